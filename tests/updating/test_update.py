"""`update`, `compare` and `rollback`."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dshift
from dshift.data.files.location import Location
from dshift.data.store import runs
from dshift.decisions.comparison import PairedOutcomes, compare_outcomes
from dshift.decisions.rules import DecisionRule
from dshift.lifecycle.jobs import read_job, run_job
from tests import helpers


def rows_of(count, seed, cause="a"):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 3)).round(4), columns=list("abc"))
    label = np.where((table[cause] > 0) ^ (rng.random(count) < 0.02), "yes", "no")
    return table.assign(site=rng.choice(["x", "y", "z"], count), id=seed * 10**6 + np.arange(count), label=label)


def shuffled(table):
    return table.assign(label=np.random.default_rng(0).permutation(table.label))


def accuracy(model, table):
    return np.mean(model.predict(table) == table.label)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    rows_of(4000, 0).to_csv(folder / "source.csv", index=False)
    dshift.select(folder / "source.csv", "label", domain="site", ignore=["id"], out=folder / "run")
    return folder / "run"


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first, tmp_path / "run")


def test_update_follows_concept_drift_but_not_noise_and_rollback_restores(first, run):
    later, late = rows_of(1000, 9, "b"), rows_of(3000, 1, "b")
    before = dshift.load(run)
    updated = dshift.update(run, late.drop(columns=["site", "id"]).assign(extra=1))
    assert accuracy(before, later) < 0.6 and accuracy(updated, later) > 0.9

    error = updated.result["target_error"]
    assert updated.result["verdict"] == "decided-by-labels" and error["low"] < 0.025 < error["high"] < 0.06
    result = (run / "result.json").read_bytes()
    for noise in (shuffled(rows_of(3000, 2, "b")), shuffled(late)):
        dshift.update(run, noise)
        assert (run / "result.json").read_bytes() == result
    assert len(list(run.glob("labels/*/*/set-aside-*.json"))) == 2
    compared = dshift.compare(run, first, later)
    assert compared["better"] == "run" and dshift.compare(first, run, later)["better"] == "other"
    assert compared["run"] == accuracy(updated, later) and [line["name"] for line in compared["domains"]] == list("xyz")
    recalls = metrics.recall_score(later.label, before.predict(later), average=None)
    assert [line["other"] for line in compared["classes"]] == pytest.approx(recalls)

    assert "Earlier ones: 0" in helpers.dshift("rollback", run).stdout
    np.testing.assert_array_equal(dshift.load(run).predict_proba(later), before.predict_proba(later))
    assert before.result["fingerprint"] in (run / "report.html").read_text()
    assert "no earlier model" in helpers.dshift("rollback", run, status=2).stderr
    assert "cannot tell" in helpers.dshift("compare", run, first, first.parent / "source.csv").stdout


def test_few_labels_wait_and_a_growing_file_counts_once(run, tmp_path):
    growing = rows_of(140, 1)
    for rows, words in ((60, "60 rows are new"), (90, "90 rows are new"), (140, "On the 35 newest rows")):
        growing[:rows].to_csv(tmp_path / "late.csv", index=False)
        assert words in helpers.dshift("update", run, tmp_path / "late.csv").stdout


def test_bad_input_records_no_labels_and_a_moved_source_can_be_given_again(tmp_path):
    rows_of(400, 0).to_parquet(source := tmp_path / "source.parquet")
    dshift.select(source, "label", candidates="subsets:1", ignore=["id", "site"], out=(run := tmp_path / "run"))
    moved, late = source.rename(tmp_path / "moved.parquet"), rows_of(800, 1, "c")
    for given, options, message in [
        (late, {"source": source}, "does not exist"),
        (late.drop(columns="label"), {"source": moved}, "no column 'label'"),
        (late.assign(label=None), {"source": moved}, "blank in every row"),
        (late.assign(label="maybe"), {"source": moved}, "Spell them alike"),
    ]:
        with pytest.raises(ValueError, match=message):
            dshift.update(run, given, **options)
        assert not list(run.glob("labels/*/*"))
    assert dshift.update(run, late, source=moved).result["selected"]["columns"] == ["c"]
    assert dshift.update(run, rows_of(800, 2, "a")).result["selected"]["columns"] == ["a"]  # the source is remembered


def test_a_run_keeps_a_stated_number_of_earlier_models(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "EARLIER_MODELS", 2)
    given = {"candidates": "columns:a", "k": 3, "out": tmp_path, "overwrite": True}
    names = [dshift.select(rows_of(100, seed), "label", **given).result["fingerprint"] for seed in range(4)]
    assert {folder.name for folder in (tmp_path / "models").iterdir()} == set(names[1:])
    assert [dshift.rollback(tmp_path).result["fingerprint"] for _ in range(2)] == [names[2], names[1]]


def test_a_kill_at_any_write_leaves_a_run_that_predicts(tmp_path, monkeypatch):
    rows_of(400, 0).to_parquet(tmp_path / "source.parquet")
    run, later, writing = tmp_path / "run", rows_of(300, 9, "b"), Location.atomic_write
    dshift.select(tmp_path / "source.parquet", "label", candidates="subsets:1", ignore=["id", "site"], out=run)
    moments = []

    def copying_the_run(location):
        if "/work/" not in location.url:  # what a kill just before this write would leave
            moments.append(shutil.copytree(run, tmp_path / str(len(moments)), ignore=shutil.ignore_patterns("work")))
        return writing(location)

    with monkeypatch.context() as patched:
        patched.setattr(Location, "atomic_write", copying_the_run)
        dshift.update(run, late := rows_of(800, 1, "b"))
    took_over = [accuracy(dshift.load(moment), later) > 0.9 for moment in moments]
    assert took_over == sorted(took_over) and len(set(took_over)) == 2
    for moment in (moments[1], moments[took_over.index(True) - 1], moments[took_over.index(True)]):
        assert accuracy(dshift.update(moment, late), later) > 0.9 > accuracy(dshift.rollback(moment), later)


JOB = """
[select]
source = "source.parquet"
label = "label"
ignore = ["id", "site"]
candidates = "subsets:1"
out = "run"
[predict]
input = "{date}.csv"
out = "predictions/{date}.parquet"
keep = ["id"]
history = "history"
[score]
labels = "labels-{date}.csv"
key = "id"
[update]
"""


def test_one_job_predicts_scores_and_updates_and_a_rerun_undoes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)
    rows_of(400, 0).to_parquet("source.parquet")
    for day in (1, 2):
        rows_of(800, day, "b").drop(columns="label").to_csv(f"2030-01-0{day}.csv", index=False)
    rows_of(800, 1, "b")[["id", "label"]].to_csv("labels-2030-01-02.csv", index=False)

    def night(day):
        return run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, day))).get("outcome_of_update")

    assert night(1) is None and "takes over" in night(2) and "had these labels before" in night(2)
    assert [json.loads(file.read_text())["matched"] for file in Path("history/scores").iterdir()] == [800]
    assert dshift.load("run").result["selected"]["columns"] == ["b"]
    dshift.rollback("run")
    night(2)
    assert dshift.load("run").result["selected"]["columns"] == ["a"]


def test_the_paired_interval_keeps_its_coverage_and_its_metrics_equal_scikit_learns():
    rng, missed = np.random.default_rng(0), 0
    for _ in range(200):  # two models that are equally good
        truth = rng.integers(3, size=200)
        first, second = np.where(rng.random((2, 200)) < 0.7, truth, rng.integers(3, size=(2, 200)))
        missed += (
            compare_outcomes(DecisionRule(), outcomes := PairedOutcomes.merged(truth, first, second, np.ones(200)))[
                "better"
            ]
            is not None
        )
    assert missed <= 16
    assert compare_outcomes(DecisionRule("balanced"), outcomes)["run"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, first)
    )
    assert compare_outcomes(DecisionRule("f1", code=2), outcomes)["other"] == pytest.approx(
        metrics.f1_score(truth == 2, second == 2)
    )


@pytest.mark.parametrize(
    ("classes", "spelled"),
    [([False, True], ["False", "True"]), ([0, 1], ["0.0", "1.0"]), (["no", "yes"], ["NO ", "Yes"])],
)
def test_the_classes_stay_as_they_were_however_late_labels_are_spelled(classes, spelled, tmp_path):
    def labelled(table, values):
        return table[["a", "b"]].assign(label=np.array(values)[(table.label == "yes").astype(int)])

    labelled(rows_of(200, 0), classes).to_parquet(tmp_path / "source.parquet")
    labelled(rows_of(500, 1, "b"), spelled).to_csv(tmp_path / "late.csv", index=False)
    dshift.select(tmp_path / "source.parquet", "label", committee=1, out=tmp_path / "run")
    updated = dshift.update(tmp_path / "run", tmp_path / "late.csv")
    assert "update" in updated.result and repr(updated.classes.tolist()) == repr(classes)


def test_an_update_needs_neither_the_file_of_costs_nor_a_column_that_the_model_does_without(tmp_path):
    (tmp_path / "costs.csv").write_text("true,no,yes\nno,0,1\nyes,20,0\n")
    rows_of(200, 0).assign(code=[f"K{i}x" for i in range(200)]).to_csv(source := tmp_path / "source.csv", index=False)
    dshift.select(source, "label", ignore=["id"], decide=f"costs:{tmp_path}/costs.csv", out=(run := tmp_path / "run"))
    (tmp_path / "costs.csv").unlink()
    late = rows_of(500, 1, "b")
    with pytest.raises(ValueError, match="no costs for the labels 'yse'"):
        dshift.update(run, late.assign(label=late.label.mask(late.index < 5, "yse")))
    frame = dshift.update(run, late).predict_frame(late, probabilities=True)
    assert "update" in dshift.load(run).result
    assert ((frame.prediction == "yes") == (20 * frame.probability_yes > frame.probability_no)).all()


def test_a_new_class_is_warned_of(run):
    late = rows_of(1000, 1, "b")
    updated = dshift.update(run, late.assign(label=late.label.mask(late.index % 50 == 0, "yse")))
    assert "'yse' are new" in updated.result["warnings"][-1]
