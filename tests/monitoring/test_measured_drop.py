"""What a history's labels and a job's events do to the status, the page, the log and the gauges."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.lifecycle.drops import detect_drop
from dshift.report import history_words
from tests.helpers import dshift as command
from tests.updating.random_histories import JOB, customers, run_night, select_first_model

LEARNING = JOB.format(input="{date}.parquet", labels="labels-{date-1}.csv")
SCORING = LEARNING.removesuffix("[update]\n")
GATE = "[gates.measured]\nmax_error = 0.2\n"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    select_first_model(folder := tmp_path_factory.mktemp("first"))
    return folder / "run"


@pytest.fixture(autouse=True)
def _here(first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first_run, "run")
    Path("job.toml").write_text(SCORING)


def put(day, cause="a", count=300, labelled=None):
    """The model has learned the cause `a`. Under the cause `b` it is wrong on over a third of the rows."""
    rows = customers(day, 1000 * day, count, cause)
    rows.drop(columns="label").to_parquet(f"2030-01-{day:02}.parquet")
    rows[["id", "label"]][:labelled].to_csv(f"labels-2030-01-{day:02}.csv", index=False)
    return rows


def night(day, *args, **options):
    put(day, *args, **options)
    return run_night(f"2030-01-{day:02}")


def log_of(day, status=0, job="job.toml"):
    return command("run", job, "--date", f"2030-01-{day:02}", status=status).stderr


def page():
    return Path("history/report.html").read_text()


def header():
    return re.search("<header.*</header>", page(), re.DOTALL)[0]


def alarm(file="job.prom"):
    return float(re.search(r"^dshift_measured_accuracy_dropped\S+ (\S+)", Path(file).read_text(), re.MULTILINE)[1])


def test_a_drop_reaches_the_status_the_page_and_the_gauge_once_and_clears_on_recovery():
    rows = put(1, "b")
    run_night("2030-01-01")
    right = np.mean(pd.read_parquet("predictions/2030-01-01.parquet").prediction == rows.label)
    assert night(2)["status"] == "drifted" and alarm() == 1
    assert f"{right:.1%} right" in header() and "Expect" not in header() and "Nothing is needed" not in header()
    before = page()
    assert run_night("2030-01-02")["status"] == "drifted" and page() == before
    assert header().count("Accuracy has dropped") == 1
    assert night(3)["status"] == "ok" and alarm() == 0 and "Nothing is needed" in header()


@pytest.mark.parametrize(("last_error", "is_refuted"), [(0.22, False), (0.35, True)])
def test_an_estimate_is_refuted_by_a_drop_only_if_its_last_batch_agrees(last_error, is_refuted):
    def record(day, error):
        score = {"error": {"value": error}, "status": "ok", "usual_error": 0.1, "matched": 1000, "effective_rows": 1000}
        return {"date": f"2030-01-0{day}", "model": "m", "score": score}

    drop = detect_drop([record(1, 0.45), record(2, last_error)])
    estimated = {"estimate": 0.25, "low": 0.2, "high": 0.3, "basis": "labels"}
    tonight = record(3, None) | {"score": None, "status": "drifted", "columns": [], "target_error": estimated}
    said = history_words.header([tonight | {"drop": drop.to_dict()}], []).accuracy
    expected = "The 2,000 labels of 2030-01-01 to 2030-01-02 show 60.0% right" if is_refuted else "Expect about 75%"
    assert drop.has_dropped and said.startswith(expected)


def test_small_samples_add_up_and_a_backfill_is_not_judged_by_later_labels():
    statuses = [night(day, "b", labelled=8)["status"] for day in range(2, 14)]
    assert statuses[:2] == ["ok", "ok"] and statuses[-1] == "drifted"
    assert night(1)["status"] == "ok" and alarm() == 1 and "accuracy has dropped" in header()


def test_commands_show_a_drop_as_soon_as_it_is_scored_and_forget_it_when_the_labels_are_corrected():
    model, rows = dshift.load("run"), put(1)
    model.write_predictions("2030-01-01.parquet", "p.csv", keep="id", history="history")
    wrong = rows.assign(label=rows.label.map({"yes": "no", "no": "yes"}))
    assert dshift.score("p.csv", wrong, key="id", history="history", metrics="job.prom").drop.has_dropped
    assert alarm() == 1 and "accuracy has dropped" in header() and "Expect" not in header()
    checked = model.check(put(2), history="history")
    assert checked.status == "drifted" and [finding.fault for finding in checked.columns] == ["dropped"]
    dshift.score("p.csv", rows, key="id", history="history", metrics="job.prom")
    assert alarm() == 0 and "dropped" not in header()
    assert model.check("2030-01-02.parquet", history="history").status == "ok" and "can be used" in header()


def test_a_job_is_not_judged_by_the_labels_of_another_that_shares_its_history_and_its_run():
    other = SCORING.replace('"{date}', '"us-{date}').replace("predictions/", "us/").replace("labels-", "us-labels-")
    Path("other.toml").write_text(other.replace("job.prom", "us.prom") + GATE)
    for day in (1, 2):
        rows = customers(50 + day, 50_000 + 1000 * day, 300, "b")
        rows.to_parquet(f"us-2030-01-0{day}.parquet")
        rows[["id", "label"]].to_csv(f"us-labels-2030-01-0{day}.csv", index=False)
        log_of(day, 3 if day == 2 else 0, "other.toml")
        assert night(day)["status"] == "ok"
    assert (alarm(), alarm("us.prom")) == (0, 1) and page().count('<tr class="gate">') == 1
    assert "The job of us-2030-01-02.parquet" in header() and "Nothing is needed" not in header()


def test_a_takeover_and_a_breach_are_logged_and_shown_once_and_the_page_says_that_the_model_is_new():
    Path("job.toml").write_text(LEARNING + GATE)
    night(1, "b", 600)
    put(2, "b")
    assert "takes over" in log_of(2, status=3)
    log_of(2, status=3)
    assert page().count('<tr class="takeover">') == page().count('<tr class="gate">') == 1
    assert "has been replaced since" in header() and "gates.measured.max_error" in page()
    Path("job.toml").write_text(LEARNING)
    log_of(2)
    assert "takes over" in page() and "gates.measured" not in page()


def test_a_missing_batch_hides_neither_the_takeover_nor_the_drop_nor_the_breach():
    Path("job.toml").write_text(LEARNING + GATE)
    night(1, "b", 600)
    said = log_of(2, status=2)
    assert "takes over" in said and "Accuracy has dropped" in said and "gates.measured.max_error" in said
    assert alarm() == 1 and "has been replaced since" in header() and '<tr class="gate">' in page()


def test_labels_that_were_left_out_are_not_called_seen():
    Path("job.toml").write_text(LEARNING)
    rows = put(1)
    rows.assign(a=100 * rows.a + 500).to_parquet("2030-01-01.parquet")
    log_of(1, status=3)
    summary = night(2)
    assert summary["status"] == "ok"  # the labels measure the fault, and not the model
    assert summary["outcome_of_update"].endswith(
        "2030-01-01 were left out of the update, because their batch is broken."
    )
    customers(9, 9000)[["id", "label"]].to_csv("labels-2030-01-02.csv", index=False)
    assert night(3)["outcome_of_update"].startswith("No label was scored")


@pytest.mark.parametrize(("out", "queue"), [("csv", ""), ("parquet", "review = 100\n")])
def test_the_page_counts_the_intervals_and_the_promises_that_held(out, queue):
    job = SCORING.replace("[score]", f"accept = 0.85\nprobabilities = true\n{queue}[score]")
    Path("job.toml").write_text(job.replace("predictions/{date}.parquet", "predictions/{date}." + out))
    errors, is_inside = [], []
    for day, cause in enumerate("aba", 1):
        rows = put(day, cause, 600)
        estimated = run_night(f"2030-01-0{day}")["target_error"]
        said = getattr(pd, f"read_{out}")(f"predictions/2030-01-0{day}.{out}")
        weights = said.review_weight.fillna(0) if queue else pd.Series(1, said.index)
        rows[weights > 0].to_csv(f"labels-2030-01-0{day}.csv", index=False)
        is_wrong = said.prediction != rows.label
        if said.accepted.any():  # none is, once labels have shown the model to be guessing
            errors.append(np.average(is_wrong, weights=weights * said.accepted))
        is_inside.append(estimated["low"] <= np.average(is_wrong, weights=weights) <= estimated["high"])
    night(4)
    scores = [json.loads(file.read_text()) for file in Path("history/scores").iterdir()]
    assert sorted(score["accepted"]["error"]["value"] for score in scores if score["accepted"]) == pytest.approx(
        sorted(errors)
    )
    assert all((score["effective_rows"] < 0.9 * score["matched"]) == bool(queue) for score in scores)
    assert f"as promised on {sum(error <= 0.15 for error in errors)} of {len(errors)} scored" in page()
    assert f"range on {sum(is_inside)} of 3 scored" in page()
    assert page().count('class="plot trend"') == 8
