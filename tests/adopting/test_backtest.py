"""`backtest` against the same nights run one by one, and against labels that it must not see."""

import datetime
import json
import logging
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.lifecycle.backtests.periods import cut_periods
from dshift.lifecycle.backtests.policies import recommend
from dshift.results.backtests import PolicyMetrics
from tests.adopting.claims import SCORES, claims, owners_mistakes, unlabelled
from tests.helpers import dshift as command

POLICIES = ["fixed", "updated", "updated-realigned"]
TABLE = pd.concat([claims(400, week, drift=4 * (week >= 3)).assign(week=week) for week in range(6)], ignore_index=True)
OPTIONS = {"time": "week", "ignore": ["id"], "scores": SCORES}


def backtest(table, out, **options):
    return dshift.backtest(table, "label", out=out, **{"start": 3} | OPTIONS | options)


def probabilities(out, policy, period):
    return pd.read_parquet(out / policy / "predictions" / f"{period.date}.parquet").probability_fraud.to_numpy()


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("backtest")


@pytest.fixture(scope="module")
def result(out):
    return backtest(TABLE, out)


@pytest.mark.parametrize("policy", POLICIES)
def test_it_agrees_with_the_same_nights_run_one_by_one(result, out, policy, tmp_path):
    model = dshift.select(TABLE[TABLE.week < 3], "label", out=tmp_path / "run", **OPTIONS)
    (replayed,) = [each for each in result.policies if each.name == policy]
    for period, (week, rows) in zip(replayed.periods, TABLE[TABLE.week >= 3].groupby("week"), strict=True):
        batch, said, late = (tmp_path / f"{name}{week}.parquet" for name in ("batch", "said", "late"))
        unlabelled(rows).to_parquet(batch, index=False)
        options = {"keep": ["id"], "probabilities": True, "accept": 0.9, "realign": policy.endswith("realigned")}
        check = model.write_predictions(
            batch, said, history=tmp_path / "history", date=f"2030-01-0{week}", **options
        ).check
        proba = pd.read_parquet(said).probability_fraud.to_numpy()
        assert probabilities(out, policy, period) == pytest.approx(proba, abs=1e-6)
        assert (period.period, period.status, period.accepted) == (week, check.status, check.promise.share)
        assert period.target_error == pytest.approx(check.target_error)
        assert period.brier == pytest.approx(np.mean((proba - (rows.label == "fraud")) ** 2))
        scored = dshift.score(said, rows[["id", "label"]], key="id", history=tmp_path / "history", out=late)
        assert period.accuracy == pytest.approx(scored.accuracy)
        if policy != "fixed":
            model = dshift.update(model, late)


def test_it_measures_the_monitored_model_and_recommends_learning_under_drift(result):
    assert [policy.name for policy in result.policies] == [*POLICIES, "monitored"]
    later = TABLE[TABLE.week >= 3]
    assert result.policies[3].accuracy == pytest.approx(1 - owners_mistakes(later).mean())
    assert result.policies[3].brier == pytest.approx(np.mean((later.p_fraud - (later.label == "fraud")) ** 2))
    assert result.recommended.startswith("updated") and len(result.to_frame()) == 12


@pytest.mark.extended
@pytest.mark.parametrize(("delay", "changed"), [(1, 4), (2, 2)])
def test_a_periods_labels_change_no_prediction_until_they_have_come(result, out, delay, changed, tmp_path):
    if delay > 1:
        result = backtest(TABLE, out := tmp_path / "first", delay=delay)
    flipped = TABLE.label.mask(TABLE.week == changed, TABLE.label.map({"fraud": "ok", "ok": "fraud"}))
    other = backtest(TABLE.assign(label=flipped), tmp_path / "other", delay=delay)
    for policy, changed_policy in zip(result.policies[:3], other.policies, strict=False):
        for period, changed_period in zip(policy.periods, changed_policy.periods, strict=True):
            is_same = np.array_equal(*(probabilities(each, policy.name, period) for each in (out, tmp_path / "other")))
            if period.period < changed + delay:
                assert is_same and period.target_error == changed_period.target_error
            elif period.period == changed + delay:
                assert is_same == (policy.name == "fixed")


@pytest.mark.extended
def test_it_resumes_at_the_night_where_it_was_stopped_and_shows_its_progress(result, tmp_path, caplog):
    class Stop(logging.Handler):
        def emit(self, record):
            if record.getMessage() == "Replaying the nights: 5/9":
                raise KeyboardInterrupt

    log = logging.getLogger("dshift")
    log.addHandler(stop := Stop())
    with caplog.at_level(logging.INFO, "dshift"), pytest.raises(KeyboardInterrupt):
        backtest(TABLE, tmp_path)
    log.removeHandler(stop)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/predictions/*.parquet")}
    assert len(written) == 5
    assert backtest(TABLE, tmp_path).policies == result.policies
    assert written == {file: file.stat().st_mtime_ns for file in written}


def test_its_job_file_runs_and_a_rerun_or_other_settings_change_nothing(result, out):
    date = result.policies[0].periods[-1].date
    assert "finished already" in command("run", result.job, "--date", date, status=(0, 3)).stderr
    assert backtest(TABLE, out) == result
    with pytest.raises(dshift.InputError, match="other inputs or settings"):
        backtest(TABLE, out, delay=2)
    assert "finished" in command("status", out).stdout


@pytest.mark.extended
def test_a_shuffled_csv_of_dates_on_a_cluster_gives_what_the_frame_does(result, tmp_path):
    dated = TABLE.assign(week=pd.Timestamp("2030-01-07") + pd.to_timedelta(7 * TABLE.week, unit="D"))
    interleaved = dated.iloc[np.argsort(np.arange(len(dated)) % 400, kind="stable")]
    interleaved.to_csv(tmp_path / "claims.csv", sep=";", decimal=",", index=False, date_format="%d.%m.%Y")
    words = ["--source", "claims.csv", "--label", "label", "--time", "week", "--ignore", "id", "--out", "out"]
    words += ["--scores", "fraud=p_fraud", "--period", "1W", "--start", "2030-01-28", "--workers", "2", "--json"]
    words += ["--separator", ";"]
    printed = json.loads(command("backtest", *words, cwd=tmp_path, env=os.environ).stdout)
    assert [each["period"] for each in printed["policies"][0]["periods"]] == ["2030-01-28", "2030-02-04", "2030-02-11"]
    for policy, expected in zip(printed["policies"], result.policies, strict=True):
        assert policy["accuracy"] == pytest.approx(expected.accuracy, abs=0.02)


@pytest.mark.extended
@pytest.mark.parametrize("cluster", [{}, {"workers": 2}], ids=["threads", "workers"])
def test_a_frames_categories_dates_and_index_mean_what_they_do_to_select(cluster, tmp_path):
    table = TABLE[TABLE.week < 4].assign(
        shop=lambda rows: pd.Categorical(rows.id % 5), is_old=lambda rows: rows.age > 1
    )
    table["filed"] = pd.Timestamp("2030-01-01", tz="Asia/Tokyo") + pd.to_timedelta(table.noise.abs() * 90, unit="D")
    table = table.set_axis(pd.Index(table.age.round(1), name="rounded"))
    result = backtest(table, tmp_path / "replayed", **cluster)
    model = dshift.select(table[table.week < 3], "label", out=tmp_path / "run", **OPTIONS)
    expected = model.predict_proba(unlabelled(table[table.week == 3]))[:, 0]
    replayed = probabilities(tmp_path / "replayed", "fixed", result.policies[0].periods[0])
    assert replayed == pytest.approx(expected, abs=1e-6)


@pytest.mark.extended
def test_empty_and_unlabelled_periods_and_a_broken_batch_do_not_stop_it(tmp_path):
    table = pd.concat([claims(400, week).assign(week=week) for week in (0, 1, 2, 3, 5, 6, 7)], ignore_index=True)
    table.loc[table.week == 7, "label"] = None
    table.loc[table.week == 5, "p_fraud"] = np.nan
    table.loc[0, "week"] = np.nan
    result = backtest(table, tmp_path, period=1)
    updated, monitored = result.policies[1::2]
    assert [period.status for period in updated.periods] == ["ok", "broken", "ok", "ok"]
    assert [period.accuracy is None for period in monitored.periods] == [False, True, False, True]
    assert updated.alarms == 1 and "1 rows have no 'week'" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay": 0}, "`delay` must be a whole number from 1"),
        ({"delay": 4}, "no labels have come"),
        ({"time": None}, "needs `time`"),
        ({"start": 0}, "leaves no rows before it"),
        ({"start": "May"}, "must be a number"),
        ({"period": "1W"}, "must be a number"),
        ({"period": 0.001}, "the limit is 1,000"),
        ({"scores": {"fraud": "size"}}, "not logits"),
    ],
)
def test_bad_options_are_refused_and_the_folder_can_then_be_used(options, message, tmp_path):
    with pytest.raises(dshift.InputError, match=message):
        backtest(TABLE, tmp_path, **options)
    assert not (tmp_path / "backtest.json").exists()


def test_it_replaces_nothing_that_is_not_its_own(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.txt").write_text("mine")
    with pytest.raises(dshift.InputError, match="holds no backtest"):
        backtest(TABLE, tmp_path, overwrite=True)
    assert (tmp_path / "data" / "mine.txt").read_text() == "mine"


@pytest.mark.extended
def test_files_that_are_put_beside_a_refused_or_a_finished_backtest_are_kept(result, out, tmp_path):
    with pytest.raises(dshift.InputError, match="must be a number"):
        backtest(TABLE, tmp_path / "refused", period="1W")
    (tmp_path / "refused").mkdir(exist_ok=True)
    (tmp_path / "refused" / "job.toml").write_text("mine")
    with pytest.raises(dshift.InputError, match="holds no backtest"):
        backtest(TABLE, tmp_path / "refused")
    finished = shutil.copytree(out, tmp_path / "finished")
    (finished / "data" / "mine.txt").write_text("mine")
    backtest(TABLE[TABLE.week < 4], finished, overwrite=True)
    assert (finished / "data" / "mine.txt").exists() and len(list(finished.glob("data/batches/*"))) == 1


@pytest.mark.parametrize(("span", "frequency"), [("1D", "D"), ("1W", "W"), ("1M", "M"), ("1q", "Q"), (None, "M")])
def test_periods_of_dates_are_those_of_the_calendar(span, frequency):
    moments = pd.date_range("2030-01-17 09:00", "2031-03-05", freq="13h")
    times = (moments - pd.Timestamp(0)).total_seconds().to_numpy()
    periods = cut_periods(times, True, None, span)
    expected = moments.to_period(frequency).start_time.strftime("%Y-%m-%d")
    assert [periods.names[index] for index in periods.of(times)] == list(expected)


def test_periods_count_from_the_start_and_each_has_a_date_of_its_own():
    periods = cut_periods(np.arange(0, 100.0), False, 35, 10)
    assert periods.names[:2] == [-5, 5] and periods.names[periods.first] == 35
    hours = cut_periods(3600 * np.arange(72.0), True, datetime.datetime(1970, 1, 2, 6), "12H")
    assert hours.names[hours.first] == "1970-01-02 06:00" and len(set(hours.dates)) == len(hours.starts) == 7


@pytest.mark.parametrize(
    ("monitored", "is_in_sample", "expected", "words"),
    [
        ({"brier": 0.21}, False, "updated", "accuracy from 70.0% to 80.0%"),
        ({"brier": 0.2015}, False, "monitored", "accuracy from 70.0% to 80.0%"),
        ({"brier": 0.01}, True, "updated", "training rows"),
        ({"brier": 0.01, "labelled": 500}, False, "updated", "no answer for 50%"),
    ],
)
def test_the_monitored_model_is_kept_only_if_it_is_as_good_on_the_same_terms(monitored, is_in_sample, expected, words):
    own = PolicyMetrics.from_dict({"name": "updated", "labelled": 1000, "brier": 0.2, "accuracy": 0.8})
    name, reason = recommend([own, own.updated(name="monitored", accuracy=0.7, **monitored)], is_in_sample)
    assert name == expected and words in reason


@pytest.mark.extended
@pytest.mark.parametrize("is_random", [True, False])
def test_a_job_learns_from_a_random_part_of_the_labels_though_a_class_has_died_out(is_random, tmp_path):
    table = pd.concat([claims(3000, week).assign(week=week) for week in (2, 3, 4)], ignore_index=True)
    table.loc[(table.week == 2) & (table.noise > 0.7), "label"] = "withdrawn"
    table = table[(table.week == 2) | (table.noise <= 0.7)]
    has_label = (table.week != 3) | (table.id % 5 == 0 if is_random else table.p_fraud > 0.8)
    backtest(table.assign(label=table.label.where(has_label)), tmp_path, scores=None)
    assert ("update" in dshift.load(tmp_path / "updated" / "run").result) == is_random


@pytest.mark.extended
def test_a_late_break_is_acted_on_whatever_a_stray_answer_or_a_tiny_period_say(tmp_path):
    table = pd.concat([TABLE[TABLE.week < 5], claims(1, 9).assign(week=5)], ignore_index=True)
    table["decided"] = np.where(table.p_fraud > 0.5, "fraud", "ok")
    table.loc[1300, "decided"], table.loc[1301, "p_fraud"] = "timeout", -1
    result = backtest(table, tmp_path, decisions="decided")
    assert result.recommended.startswith("updated")
    answered = table[table.week >= 3].drop([1300, 1301])
    assert result.policies[3].accuracy == pytest.approx(1 - owners_mistakes(answered).mean())
