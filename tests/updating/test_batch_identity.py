"""A batch is its job and its date, and a row is its key: revisions, shared histories and wrong dates."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.errors import GateError
from tests import helpers
from tests.updating.random_histories import (
    JOB,
    customers,
    label_gauges,
    ledger_rows,
    run_night,
    scores,
    select_first_model,
)

NIGHTLY = JOB.format(input="{date}.parquet", labels="labels.csv")
SCORE_ONLY = NIGHTLY.replace("[update]\n", "")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    select_first_model(folder := tmp_path_factory.mktemp("first"))
    return folder


@pytest.fixture(autouse=True)
def _here(first, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copytree(first / "run", "run")
    Path("job.toml").write_text(NIGHTLY)


def night(date, batch=None, labels=None, **options):
    date = f"2030-01-{date:02}" if isinstance(date, int) else date
    if batch is not None:
        batch.drop(columns="label").to_parquet(f"{date}.parquet")
    Path("labels.csv").unlink(missing_ok=True)
    if labels is not None:
        labels.drop(columns=["a", "b"]).to_csv("labels.csv", index=False)
    return run_night(date, **options)


def accuracy_of(file, rows):
    said = pd.read_parquet(file).set_index("id").prediction
    return pytest.approx(np.mean(said[rows.id].to_numpy() == rows.label))


def test_a_job_learns_before_it_predicts_and_even_with_no_batch():
    night(1, one := customers(1, 1000, 600))
    with pytest.raises(dshift.InputError, match="does not exist"):
        night(2, None, one)
    assert dshift.load("run").result["selected"]["columns"] == ["b"] and label_gauges() == {"scored": 600}
    dshift.rollback("run")
    night(3, three := customers(3, 3000, 600))
    summary = night(4, four := customers(4, 4000), three)
    assert accuracy_of("predictions/2030-01-04.parquet", four).expected > 0.85
    assert summary["labels"]["scored"] == 600 and "takes over" in summary["outcome_of_update"]


def test_bad_labels_cost_no_night_its_predictions():
    with pytest.raises(dshift.InputError, match="no column 'id'"):
        night(1, one := customers(1, 1000), one.rename(columns={"id": "customer"}))
    night(2, customers(2, 2000), one)
    assert scores()["2030-01-01"][0] == 120


def test_a_half_labelled_batch_that_is_labelled_again_keeps_its_first_predictions():
    rows = customers(1, 1000, 410)
    night(1, rows[:400])
    expected = accuracy_of("predictions/2030-01-01.parquet", rows[:400]).expected
    night(2, customers(2, 2000), rows[:200])
    night(1, rows.sample(frac=1, random_state=0), overwrite=True)
    assert accuracy_of("predictions/2030-01-01.parquet", rows[:400]).expected > expected + 0.15
    late = accuracy_of("predictions/2030-01-01.parquet", rows[400:]).expected
    night(3, customers(3, 3000), rows)
    assert scores() == {"2030-01-01": (410, pytest.approx((400 * expected + 10 * late) / 410))}
    assert sorted(ledger_rows()) == sorted(zip(rows.a, rows.label, strict=True))


@pytest.mark.parametrize("out", ["p.parquet", "p.csv", "other.parquet"])
def test_by_hand_too_a_relabelled_batch_never_scores_better_and_is_learned_once(out):
    rows = customers(1, 1000, 400)
    given = {"keep": ["id"], "history": "history", "date": "2030-01-01"}
    rows.drop(columns="label").to_parquet("batch.parquet")
    dshift.load("run").write_predictions("batch.parquet", "p.parquet", **given)
    before = dshift.score("p.parquet", rows, key="id", history="history", out="late.parquet")
    updated = dshift.update("run", "late.parquet")

    rows.drop(columns="label").assign(b=rows.b.round(2))[::-1].to_parquet("batch.parquet")
    updated.write_predictions("batch.parquet", out, **given)
    after = dshift.score(out, rows, key="id", history="history", out="again.csv")
    assert after.accuracy == pytest.approx(before.accuracy) and dshift.score(out, rows, key="id").accuracy > 0.9
    assert scores() == {"2030-01-01": (400, before.accuracy)}
    dshift.update("run", "again.csv")
    assert len(ledger_rows()) == 400


def test_rows_that_a_model_learned_by_hand_judge_it_neither_in_a_job_nor_in_compare(first):
    rows = customers(1, 1000, 500)
    dshift.update("run", rows[:400])
    night(1, rows)
    night(2, customers(2, 2000), rows)
    assert label_gauges() == {"scored": 100, "learned": 400} and scores()["2030-01-01"][0] == 100
    assert dshift.compare(first / "run", "run", customers(3, 3000, 400)).better == "other"
    flattered = dshift.compare(first / "run", "run", rows[:400])
    assert flattered.high < 0 or flattered.low > 0
    assert flattered.better is None and "learned from 400" in flattered.warnings[0]


def test_a_customer_who_comes_again_unchanged_on_another_date_is_another_row():
    same = customers(1, 1000, 300)
    for day in (1, 2):
        rows = pd.concat([same, customers(day + 1, 2000 * day, 300)])
        rows.to_parquet("batch.parquet")
        model = dshift.load("run")
        model.write_predictions("batch.parquet", "p.parquet", keep=["id"], history="history", date=f"2030-01-0{day}")
        assert dshift.score("p.parquet", rows, key="id", history="history", out="late.parquet").matched == 600
        assert "update" in dshift.update("run", "late.parquet").result
    assert len(ledger_rows()) == 1200


def test_without_a_date_each_table_of_a_day_is_a_batch_of_its_own():
    model = dshift.load("run")
    for seed in (1, 2):
        model.write_predictions(rows := customers(seed), "p.parquet", keep=["id"], history="history")
        assert dshift.score("p.parquet", rows, key="id", history="history").accuracy == accuracy_of("p.parquet", rows)
    assert len(list(Path("history/scores").iterdir())) == 2


def test_a_rerun_is_finished_by_its_rows_and_without_a_kept_column_by_their_order_too():
    Path("job.toml").write_text('[predict]\nrun = "run"\ninput = "{date}.parquet"\nout = "p.csv"\n')
    night(1, rows := customers(1))
    written = Path("p.csv").stat().st_mtime_ns
    night(1, rows.assign(id="another", extra=1))
    assert Path("p.csv").stat().st_mtime_ns == written
    for changed in (rows[::-1], rows.assign(a=rows.a.mask(rows.index == 7, 0.0)), rows[:-1]):
        with pytest.raises(dshift.InputError, match="other inputs"):
            night(1, changed)


def test_two_jobs_of_one_run_share_a_history_though_their_keys_overlap_and_their_sizes_differ():
    regions = {"north": 2000, "south": 60}
    for region in regions:
        job = SCORE_ONLY.replace('"{date}', f'"{region}-{{date}}').replace("predictions/", f"{region}/")
        Path(f"{region}.toml").write_text(job.replace("labels.csv", f"{region}.csv") + 'date = "{date-1}"\n')
    expected = set()
    for day in range(1, 7):
        for region, count in regions.items():
            customers([day, count], count=count).drop(columns="label").to_parquet(f"{region}-2030-01-0{day}.parquet")
            if day > 1:
                labels = customers([day - 1, count], count=count)
                labels[["id", "label"]].to_csv(f"{region}.csv", index=False)
                expected.add((count, round(accuracy_of(f"{region}/2030-01-0{day - 1}.parquet", labels).expected, 6)))
            assert run_night(f"2030-01-0{day}", file=f"{region}.toml")["status"] != "broken"
    found = [pd.read_json(file, typ="series") for file in Path("history/scores").iterdir()]
    assert len(found) == 10 and {(score.matched, round(score.accuracy, 6)) for score in found} == expected


@pytest.mark.parametrize(
    "edit", [("predictions/", "elsewhere/"), ('"{date}', '"new-{date}'), ('"run"', '"other"'), None]
)
def test_a_job_keeps_its_batches_and_waiting_labels_when_it_is_edited_or_moved(edit, monkeypatch):
    Path("job.toml").write_text(SCORE_ONLY)
    one, two = customers(1, 1000), customers(2, 2000)
    night(1, one, two)
    shutil.copytree("run", "other")
    two.drop(columns="label").to_parquet("new-2030-01-02.parquet")
    if edit:
        Path("job.toml").write_text(SCORE_ONLY.replace(*edit))
    else:
        monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    night(2, two, one)
    assert label_gauges() == {"scored": 240}


def test_each_label_is_scored_or_waits_or_is_set_aside_for_a_reason():
    Path("job.toml").write_text(SCORE_ONLY + "days = 1\n")
    one, never = customers(1, 1000), customers(9, 9000, 5)
    night(1, one.assign(id=one.id.mask(one.index == 1, one.id[0])))
    labels = pd.concat([one[:1], one[2:100], one[2:5], one[100:104].assign(label="Pending"), never])
    labels = pd.concat([labels, one[110:112].assign(label=None)])
    night(2, two := customers(2, 2000), labels)
    expected = {"scored": 98, "repeated_key": 1, "repeated": 3, "placeholder": 4, "waiting": 5, "missing": 2}
    assert label_gauges() == expected and sum(expected.values()) == len(labels)
    said = helpers.dshift("run", "job.toml", "--date", "2030-01-02")
    assert "98 scored, 5 waiting for their batch, 10 set aside" in " ".join(said.stdout.split())

    night(3, customers(3, 3000), pd.concat([one[2:100], two]))
    assert label_gauges() == {"too_late": 98, "scored": 120, "waiting": 5}
    night(4, customers(4, 4000))
    assert label_gauges() == {"expired": 5}


def test_score_sets_aside_the_labels_of_a_key_that_several_rows_have():
    predictions = pd.DataFrame({"id": [1, 1, 2], "prediction": ["yes", "no", "no"], "confidence": 0.9})
    found = dshift.score(predictions, pd.DataFrame({"id": [1, 2], "y": ["yes", "no"]}), key="id")
    assert (found.matched, found.accuracy, found.set_aside_labels, found.unmatched_labels) == (1, 1.0, 1, 0)
    with pytest.raises(dshift.InputError, match="tells its rows apart"):
        dshift.score(predictions, pd.DataFrame({"id": [1], "y": ["yes"]}), key="id")


@pytest.mark.parametrize("wrong", ["2031-01-02", "2029-01-02", "2030-01-01"])
def test_a_batch_that_also_ran_under_a_wrong_date_is_scored_and_learned_once(wrong):
    Path("job.toml").write_text(NIGHTLY + '[gates]\nstatus = ["ok", "drifted", "broken"]\n')
    one, two = customers(1, 1000), customers(2, 2000)
    night(1, one)
    night(wrong, two, overwrite=True)
    night(2, two)
    for day in (3, 4):
        night(day, customers(day, 1000 * day), pd.concat([one, two]))
        assert label_gauges() == {"scored": 240}
    assert [count for count, _ in scores().values()] in ([120, 120], [240]) and len(ledger_rows()) == 240


def test_nights_under_a_wrong_year_delete_no_copy_and_freeze_no_gauge():
    Path("job.toml").write_text(NIGHTLY.replace("[update]", "days = 5\n[update]"))
    night(1, one := customers(1, 1000))
    shutil.rmtree("predictions")
    Path("2030-01-01.parquet").unlink()
    night("2031-01-02", two := customers(2, 2000))
    night("2031-01-03", customers(3, 3000, 77))
    night(4, customers(4, 4000, 99), pd.concat([one, two]))
    assert len(ledger_rows()) == 240 and 'dshift_batch_rows{name="job"} 99' in Path("job.prom").read_text()


def test_a_date_that_has_not_come_outranks_no_later_correction():
    Path("job.toml").write_text(SCORE_ONLY)
    day = {days: str(datetime.date.today() + datetime.timedelta(days)) for days in (-3, -2, 30)}
    night(day[-3], one := customers(1, 1000))
    night(day[30], customers(2, 2000), one.assign(label=one.label[::-1].to_numpy()))
    night(day[-2], customers(3, 3000, 99), one)
    assert scores()[day[-3]] == (120, accuracy_of(f"predictions/{day[-3]}.parquet", one))
    assert 'dshift_batch_rows{name="job"} 99' in Path("job.prom").read_text()


def test_a_broken_batch_that_is_mended_after_its_labels_came_is_learned_from_the_mended_rows():
    one = customers(1, 1000, 200)
    with pytest.raises(GateError):
        night(1, one.assign(a=0.0))
    night(2, customers(2, 2000), one)
    broken_score = scores()
    assert not ledger_rows()
    night(1, one, overwrite=True)
    assert scores() == broken_score and sorted(ledger_rows()) == sorted(zip(one.a, one.label, strict=True))


def test_a_batch_that_is_sent_again_under_the_next_date_judges_no_model_and_is_learned_once():
    Path("job.toml").write_text(NIGHTLY.replace("[update]", 'date = "{date-1}"\n[update]'))
    rows = customers(1, 1000, 610)
    night(1, rows[:600])
    night(2, rows, rows[:600])
    night(3, customers(3, 3000), rows)
    assert label_gauges() == {"scored": 10, "learned": 600} and len(ledger_rows()) == 610


def test_a_learned_row_takes_the_values_of_its_latest_revision():
    rows = customers(1, 1000, 300)
    wrong = rows.assign(a=rows.a + 0.01, b=rows.b + 0.01)
    night(1, rows)
    night(2, customers(2, 2000), rows)
    for revision in (wrong, rows, wrong):
        night(1, revision, overwrite=True)
        assert ledger_rows()[-300:] == list(zip(revision.a, revision.label, strict=True))


def test_a_growing_files_old_labels_never_go_to_a_later_row_with_the_same_key():
    Path("job.toml").write_text(SCORE_ONLY + "days = 1\n")
    batches = [customers(day, 1000 * day) for day in (1, 2, 3)]
    for day, rows in enumerate(batches, 1):
        night(day, rows, pd.concat(batches[: day - 1]) if day > 1 else None)
    with pytest.raises(dshift.InputError, match="120 keys"):
        night(4, returning := customers(4, 1000), pd.concat(batches))
    assert "2030-01-04" not in scores()
    night(5, customers(5, 5000), returning)  # a file of that night's own labels is not ambiguous
    assert scores()["2030-01-04"] == (120, accuracy_of("predictions/2030-01-04.parquet", returning))


@pytest.mark.parametrize("date", ["2030-01-02", "2030-01-02T00:00:00+01:00", "2030-01-03T00:30:00+01:00"])
def test_a_labels_date_may_be_a_midnight_in_any_zone_and_one_that_is_blank_costs_only_its_row(date):
    Path("job.toml").write_text(SCORE_ONLY + 'date = "night"\n')
    night(1, customers(1), customers(1)[:0].assign(night=None))
    night(2, two := customers(2), two.assign(label=None, night=date))
    assert label_gauges() == {"missing": 120}
    night(3, customers(3), two.assign(night=pd.Series(date, two.index).mask(two.index == 0)))
    assert label_gauges() == {"scored": 119, "missing": 1} and list(scores()) == ["2030-01-02"]


def test_two_jobs_of_one_run_and_one_input_each_have_their_own_score_and_their_own_waiting_labels():
    Path("job.toml").write_text(SCORE_ONLY)
    other = SCORE_ONLY.replace('"predictions/', '"other/').replace("keep =", 'decide = "recall:yes=0.99"\nkeep =')
    Path("other.toml").write_text(other)
    two = customers(2, 2000)
    for file in ("job.toml", "other.toml"):
        night(1, customers(1, 1000), two, file=file)
    for file in ("job.toml", "other.toml"):
        night(2, two, file=file)
    found = sorted(pd.read_json(file, typ="series").accuracy for file in Path("history/scores").iterdir())
    expected = sorted(accuracy_of(f"{out}/2030-01-02.parquet", two).expected for out in ("predictions", "other"))
    assert found == pytest.approx(expected) and found[0] != found[1]
