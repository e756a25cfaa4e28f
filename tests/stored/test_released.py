"""What earlier releases stored still opens, and gives the answers that it gave."""

import datetime
import json
import pickle
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.data.files.location import Location
from dshift.lifecycle.jobs import read_job, run_job
from dshift.modalities.encoders.cache import Cache
from tests.stored.make import table

HERE = Path(__file__).parent


@pytest.mark.parametrize("expected", sorted(HERE.glob("v*/*.csv")), ids=lambda path: str(path.relative_to(HERE)))
def test_the_earliest_stored_runs_and_datasets_give_their_recorded_predictions(expected):
    model = dshift.load(expected.with_suffix(""))
    found = model.predict_frame(expected.parent / "target.zarr")
    pd.testing.assert_frame_equal(found, pd.read_csv(expected), check_dtype=False, atol=1e-5)
    assert len(set(model.ask(5))) == 5


@pytest.mark.parametrize(
    "expected", sorted(file.with_suffix(".csv") for file in HERE.glob("0.*/[rc]*/*.npy")), ids=lambda path: path.stem
)
def test_released_models_give_their_recorded_probabilities_and_embeddings(expected):
    model = dshift.load(expected.with_suffix(""))
    rows = expected.parent / ("query.h5ad" if expected.stem == "cells" else "target.zarr")
    found = model.predict_frame(rows, probabilities=True)
    pd.testing.assert_frame_equal(found, pd.read_csv(expected), check_dtype=False, atol=1e-4)
    np.testing.assert_allclose(model.transform(rows), np.load(expected.with_suffix(".npy")), atol=1e-3)
    assert model.check(rows)["status"] != "broken"


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
@pytest.mark.parametrize("file", sorted(HERE.glob("0.*/*/*.pickle")), ids=lambda path: path.stem)
def test_each_releases_pickles_give_their_recorded_probabilities(file):
    if file.stem == "reweighted":
        pytest.importorskip("sklearn", minversion="1.8")  # it holds that library's own estimator
    estimator, rows, expected = pickle.loads(file.read_bytes())
    for copy in (estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(copy.predict_proba(pd.DataFrame(rows)), expected, atol=1e-5)


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/raw")), ids=lambda path: path.parent.name)
def test_an_updated_run_can_be_rolled_back(folder, tmp_path):
    run, rows = shutil.copytree(folder / "updated", tmp_path / "run"), folder / "target.zarr"
    newer = dshift.load(run).predict(rows)
    assert np.mean(dshift.rollback(run).predict(rows) == newer) < 0.3


@pytest.mark.parametrize("job", sorted(HERE.glob("0.*/job")), ids=lambda path: path.parent.name)
def test_a_job_stays_finished_and_its_history_and_outputs_can_be_added_to(job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(job, tmp_path / "copy"))
    before = {name: Path(name).read_bytes() for name in ("run/result.json", "predictions.csv")}
    run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 2)))
    assert before == {name: Path(name).read_bytes() for name in before}
    dshift.load("run").write_predictions("source.csv", "predictions.csv", history="history")
    rows = pd.read_csv("predictions.csv")
    assert len(rows) == 120 and Path("history/report.html").read_text().count("<tr><td>") == 2


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/ledgers")), ids=lambda path: path.parent.name)
def test_ledgers_carry_on_with_the_labels_of_a_batch_that_is_gone(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 3)))
    (score,) = Path("history/scores").iterdir()
    assert json.loads(score.read_text())["matched"] == 300
    assert [len(pd.read_parquet(file)) for file in sorted(Path("run/labels").rglob("rows.parquet"))] == [50, 250]
    rows, vectors = Cache(Location.of("cache")).look_up(np.array([3, 99]))
    assert rows.tolist() == [0] and np.concatenate(vectors).tolist() == [[3, 3]]


@pytest.mark.parametrize("job", sorted(HERE.glob("0.[45]/job")), ids=lambda path: path.parent.name)
def test_a_night_that_an_earlier_release_scored_keeps_its_score_when_it_is_labelled_again(job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(job, tmp_path / "copy"))
    (score,) = Path("history/scores").iterdir()
    before = json.loads(score.read_text())
    Path("job.toml").write_text(
        '[predict]\nrun = "run"\ninput = "target.csv"\nkeep = ["id"]\nhistory = "history"\nout = "predictions.csv"\n'
        '[score]\nlabels = "labels.csv"\nkey = "id"\n[gates]\nstatus = ["ok", "drifted", "broken"]\n'
    )
    rows = pd.read_csv("target.csv")
    rows.assign(a=-rows.a)[::-1].to_csv("target.csv", index=False)
    for _ in range(2):
        summary = run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 2)), overwrite=True)
        rows[["id", "label"]].to_csv("labels.csv", index=False)
    after = json.loads(score.read_text())
    assert list(Path("history/scores").iterdir()) == [score] and summary["labels"]["scored"] == 60
    assert (after["matched"], after["accuracy"], after["entries"]) == (60, pytest.approx(before["accuracy"]), 1)
    assert Path("history/report.html").read_text().count("<tr><td>") == 1


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/nights")), ids=lambda path: path.parent.name)
def test_revisions_and_waiting_labels_carry_on_without_their_source(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    assert run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 3)))["labels"]["scored"] == 70 + 40
    found = sorted((score["matched"], score["accuracy"]) for score in map(read_json, Path("history/scores").iterdir()))
    assert [count for count, _ in found] == [40, 310] and found[1][1] < 0.7
    assert [len(pd.read_parquet(file)) for file in sorted(Path("run/labels").rglob("rows.parquet"))] == [250, 60, 40]


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/pooled")), ids=lambda path: path.parent.name)
def test_a_pooled_model_gives_its_answers_and_carries_on_with_its_track_record(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    model = dshift.load("run")
    answers = model.predict_frame("batch-2030-01-04.csv", probabilities=True)
    pd.testing.assert_frame_equal(answers, pd.read_csv("answers.csv"), atol=1e-4, check_dtype=False)
    summary = run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 4)))
    assert len(summary["update"]["labels"]) == 3 and summary["update"]["rows"] > 110
    assert "missed on 2 earlier batches" in summary["target_error"]["note"]


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/repaired")), ids=lambda path: path.parent.name)
def test_a_repaired_model_gives_its_answers_and_its_history_knows_its_rows(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    model = dshift.load("run")
    assert {repair.name: repair.action for repair in model.result.repairs} == {"a": "undone", "b": "avoided"}
    answers = model.predict_frame("batch-2.csv", probabilities=True)
    pd.testing.assert_frame_equal(answers, pd.read_csv("answers.txt"), atol=1e-4, check_dtype=False)
    again = model.check(pd.read_csv("batch-1.csv").assign(loaded=2), history="history", date="2030-01-02")
    assert "stale" in [finding.fault for finding in again.columns]


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/monitored")), ids=lambda path: path.parent.name)
def test_a_backtest_opens_and_its_monitored_model_is_checked_and_diagnosed(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    assert len(dshift.BacktestResult.from_dict(read_json(Path("backtest/result.json"))).to_frame()) == 12
    model = dshift.load("backtest/fixed/run")
    answers = model.predict_frame("late.csv", probabilities=True)
    pd.testing.assert_frame_equal(answers, pd.read_csv("answers.csv"), atol=1e-4, check_dtype=False)
    assert model.diagnose("late.csv").monitored.error_change.concept_shift > 0.2
    model.check("late.csv", history="backtest/fixed/history", date="2001-01-06")
    assert "The largest cause is concept drift" in Path("backtest/fixed/history/report.html").read_text()


@pytest.mark.parametrize("run", sorted(HERE.glob("0.*/runs/one-domain")), ids=lambda path: path.parent.parent.name)
def test_an_earlier_model_finds_its_own_target_sound_and_repairs_another_unit(run):
    model, target = dshift.load(run), table(400, 1, 0.5)
    assert model.check(target.assign(a=target.a + 6)).status == "ok" and model.check(target).status != "broken"
    in_cents = target.assign(a=100 * target.a)
    realigned = model.realign(in_cents)
    assert realigned.check(in_cents).status == "broken" and realigned.result.repairs[0].action == "undone"
    assert np.mean(realigned.predict(in_cents) == model.realign(target).predict(target)) > 0.9


def test_the_source_sample_that_is_recovered_from_a_model_of_0_5_is_the_sources_own():
    reference = dshift.load(HERE / "0.5" / "runs" / "one-domain")._saved.reference
    recovered = reference.profiler.source_rows([reference.names.index("a")])[:, 0]
    np.testing.assert_allclose(np.sort(recovered), np.sort(table(120, 0, 0).a), atol=1e-4)


def read_json(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize("cells", sorted(HERE.glob("0.*/cells")), ids=lambda path: path.parent.name)
def test_a_labelled_h5ad_is_known_as_ours(cells, tmp_path):
    folder = shutil.copytree(cells, tmp_path / "copy")
    before = anndata.read_h5ad(folder / "labelled.h5ad").obs
    dshift.load(folder / "cells").write_predictions(folder / "query.h5ad", folder / "labelled.h5ad")
    pd.testing.assert_frame_equal(anndata.read_h5ad(folder / "labelled.h5ad").obs, before, atol=1e-4)


@pytest.mark.parametrize("file", sorted(HERE.glob("v*/job.toml")), ids=lambda path: path.parent.name)
def test_released_job_files_are_still_parsed(file):
    job = read_job(Location.of(file), datetime.date(2030, 1, 2))
    assert job.predict.out == "p/2030-01-02.csv" and job.cluster.slurm.cores == 2 and job.select.k == 5


@pytest.mark.parametrize("file", sorted(HERE.glob("pickles/*.pickle")), ids=lambda path: path.stem)
def test_the_earliest_pickled_estimators_keep_their_probabilities_and_parameters(file):
    estimator, rows, expected = pickle.loads(file.read_bytes())
    for own in (estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(own.predict_proba(pd.DataFrame(rows)), expected, atol=1e-5)
    assert estimator.get_params()["budget"] is None and estimator.get_params()["committee"] == 3


def test_a_job_that_0_1_finished_stays_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "finished-0.1", tmp_path / "copy"))
    before = {name: Path(name).read_bytes() for name in ("run/result.json", "predictions.csv")}
    run_job(read_job(Location.of("job.toml"), datetime.date.today()))
    Path("job.toml").write_text(Path("job.toml").read_text() + '[gates]\nstatus = ["ok", "drifted"]\n')
    assert run_job(read_job(Location.of("job.toml"), datetime.date.today()))["status"] in ("ok", "drifted")
    assert before == {name: Path(name).read_bytes() for name in before}


def test_a_model_of_0_1_checks_what_it_can_and_says_so():
    model, batch = dshift.load(HERE / "v1" / "committee"), pd.read_csv(HERE / "finished-0.1" / "source.csv")
    assert model.check(batch)["status"] == "ok" and "earlier release" in model.check(batch)["notes"][0]
    found = model.check(batch.assign(b=100 * batch.b))
    assert found["status"] == "broken" and found["columns"][0]["name"] == "b"
    with pytest.raises(ValueError, match="select again"):
        model.realign(batch)


@pytest.mark.parametrize("folder", sorted(HERE.glob("cells-*")), ids=lambda path: path.name)
def test_released_single_cell_models_give_their_recorded_predictions(folder):
    found = dshift.load(folder / "run").predict_frame(folder / "query.h5ad")
    pd.testing.assert_frame_equal(found, pd.read_csv(folder / "expected.csv"), check_dtype=False, atol=1e-4)


def test_a_model_of_0_4_is_realigned_by_todays_rule_and_says_that_it_has_no_neighbors():
    model, rows = dshift.load(HERE / "0.4" / "runs" / "one-domain"), pd.read_csv(HERE / "0.4" / "job" / "source.csv")
    apart = rows.assign(
        **{name: rows[name] / 3 + 2 * (rows.label == label) for name, label in zip("abc", "xyz", strict=True)}
    )
    drifted = apart.assign(a=apart.a - 4, b=apart.b + 4)
    assert np.mean(model.predict(drifted) == rows.label) < 0.7
    assert np.mean(model.realign(drifted).predict(drifted) == rows.label) > 0.9
    with pytest.raises(ValueError, match="Select again"):
        model.neighbors(rows)


@pytest.mark.parametrize("folder", sorted(HERE.glob("0.*/systems")), ids=lambda path: path.parent.name)
@pytest.mark.parametrize("output", ["parts", "delta"])
def test_predictions_keep_their_origin_and_metrics_their_gauges(folder, output, tmp_path):
    if output == "delta":
        pytest.importorskip("deltalake")
    file = Path(shutil.copy(folder / "nightly.prom", tmp_path))
    before = set(file.read_text().splitlines())
    figures = dshift.score(folder / output, folder / "labels.csv", key="id", metrics=file)
    assert figures["matched"] == 60 and figures["estimated"] and before < set(file.read_text().splitlines())
