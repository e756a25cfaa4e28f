"""With a history, a batch's estimate, interval, metrics and thresholds rest on the labels of earlier batches."""

import datetime
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import dshift
from dshift.methods.forecast_interval import forecast_half_width
from dshift.methods.top_label_recalibration import fit_top_label_recalibration, recalibrated_proba


def rows_of(seed, count=1500, slope=4.0, offset=0.0, level=0.0):
    """`level` moves the price, and leaves the label to follow its distance from that level."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, count))
    label = rng.random(count) < expit(slope * x + z + offset)
    return pd.DataFrame({"id": seed * 10**5 + np.arange(count), "price": x + level, "z": z, "label": label})


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    source = pd.concat(rows_of(100 + month, 500).assign(month=month) for month in range(6))
    dshift.select(source, "label", time="month", ignore=["id"], out=folder / "run")
    return folder / "run"


@pytest.fixture(autouse=True)
def here(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first, "run")


def date_of(day):
    return datetime.date(2030, 1, 1) + datetime.timedelta(day)


def night(day, rows, is_labelled=True, **options):
    """Predicts and scores a batch, and returns its check and its predictions."""
    out = f"{day}.parquet"
    options |= {"keep": "id", "history": "history", "date": date_of(day)}
    check = dshift.load("run").write_predictions(rows.drop(columns="label"), out, **options).check
    written = pd.read_parquet(out)
    if is_labelled:
        labelled = rows[written.review] if "review" in options else rows
        dshift.score(out, labelled[["id", "label"]], key="id", history="history")
    return check, written


def check_on(day, rows):
    shutil.rmtree("copy", ignore_errors=True)
    return dshift.load("run").check(rows, history=shutil.copytree("history", "copy"), date=date_of(day))


def width(check):
    return check.target_error.high - check.target_error.low


def test_the_forecast_interval_holds_nine_times_in_ten():
    misses = np.random.default_rng(0).normal(scale=0.04, size=2000)
    held = [abs(misses[i]) <= forecast_half_width(misses[max(0, i - 60) : i], 0.025) for i in range(len(misses))]
    assert 0.88 < np.mean(held) < 0.93


def test_predictions_and_confidences_alone_recalibrate_three_classes():
    rng = np.random.default_rng(0)
    scores = 2 * rng.normal(size=(20_000, 3))
    proba, true_proba = softmax(scores, axis=1), softmax(0.6 * scores + [1, 0, 0], axis=1)
    labels = (rng.random((len(proba), 1)) > true_proba.cumsum(axis=1)).sum(axis=1)
    predictions = proba.argmax(axis=1)
    pool = fit_top_label_recalibration(predictions, proba.max(axis=1), labels, np.ones(len(labels)), 3)
    found = recalibrated_proba(pool, proba, predictions)
    np.testing.assert_allclose(found.mean(axis=0), true_proba.mean(axis=0), atol=0.01)
    assert abs(found - true_proba).mean() < 0.4 * abs(proba - true_proba).mean()


@pytest.mark.parametrize("options", [{}, {"review": 600}, {"per_class": True}])
def test_labels_correct_the_estimate_the_metrics_and_the_threshold_of_a_model_that_is_never_updated(options):
    for day in range(4):
        rows = rows_of(day, slope=1.8, offset=0.7)
        check, written = night(day, rows, accept=0.85, **options)
        is_right = written.prediction == rows.label
        if not day:  # concept drift does not show without labels
            assert check.target_error.high < 1 - is_right.mean() and is_right[written.accepted].mean() < 0.8
    assert check.target_error.basis == "labels" and check.evidence.age == 1
    assert check.target_error.estimate == pytest.approx(1 - is_right.mean(), abs=0.035)
    assert check.expected[1].recall == pytest.approx(metrics.recall_score(rows.label, written.prediction), abs=0.05)
    assert check.shares[1].estimate == pytest.approx(rows.label.mean(), abs=0.04)
    assert is_right[written.accepted].mean() > 0.84 and check.promise.share == written.accepted.mean() > 0.2


def test_the_interval_narrows_with_good_estimates_and_widens_with_age_and_with_what_has_moved():
    widths = [width(night(day, rows_of(day))[0]) for day in range(8)]
    assert widths[-1] < 0.6 * widths[1]
    fresh = check_on(8, rows_of(8))
    assert width(check_on(16, rows_of(8))) > 2 * width(fresh)
    assert width(check_on(8, rows_of(8, level=0.6))) > 1.5 * width(fresh)


def test_a_batch_is_judged_neither_by_its_own_labels_nor_by_later_ones_nor_by_another_models():
    rows = rows_of(1, slope=1.0)
    blind = night(1, rows)[0].target_error
    night(2, rows_of(2, slope=1.0))
    assert check_on(1, rows).target_error == blind and check_on(3, rows_of(3)).target_error.estimate > 0.25
    dshift.select(rows_of(4), "label", ignore=["id"], out="run", overwrite=True)
    anew = check_on(3, rows_of(3)).target_error
    assert anew.estimate < 0.16 and anew.high > 0.3  # but such estimates have missed before


@pytest.mark.parametrize("nights", [0, 3])
@pytest.mark.parametrize("level", [-1.2, 2.5])
def test_a_main_column_that_has_left_its_range_never_makes_the_estimate_surer(nights, level):
    for day in range(nights):
        night(day, rows_of(day))
    usual = night(nights, rows_of(7), is_labelled=False)[0].target_error.estimate
    rows = rows_of(8, level=level)
    rows["z"] += 0.6  # so that it is another population, and nothing is repaired
    check, written = night(nights + 1, rows, accept=0.9)
    is_right = written.prediction == rows.label
    assert check.status == "drifted" and check.target_error.estimate > usual - 0.015
    assert check.target_error.high > 1 - is_right.mean() > usual + 0.1
    if nights or check.columns:
        assert not written.accepted.any() or is_right[written.accepted].mean() > 0.85


def test_a_fault_that_lasts_is_drift_only_once_labels_have_shown_it_to_do_little_harm():
    def with_gaps(rows):
        return rows.assign(price=rows.price.mask(rows.index % 9 == 0))

    night(0, rows_of(0))
    statuses = [night(day, with_gaps(rows_of(day)), is_labelled=day > 1)[0].status for day in (1, 2, 3, 4)]
    assert statuses == ["broken", "broken", "broken", "drifted"]
    for day in (5, 6, 7):
        rows = rows_of(day)
        check, written = night(day, rows.assign(price=0.5))
        assert check.status == "broken" and check.target_error.high > np.mean(written.prediction != rows.label)
    assert night(8, rows_of(8))[0].target_error.estimate < 0.2  # nor have those labels misled the estimate


def test_select_is_no_surer_of_a_target_whose_main_column_has_left_the_source():
    source = rows_of(0, 3000).drop(columns="id")
    target = rows_of(1, level=3.0)
    model = dshift.select(source, "label", target=target[["price", "z"]], adapt="never", out="other")
    error = model.result.target_error
    assert error.estimate > 0.1 and error.high > np.mean(model.predict(target) != target.label)


def test_the_accuracy_that_a_decision_rule_gives_up_is_no_drop():
    checks = [night(day, rows_of(day), decide="recall:True=0.999")[0] for day in range(3)]
    assert checks[-1].target_error.estimate > 0.2 and [check.status for check in checks] == ["ok"] * 3


def test_the_first_few_labels_of_a_batch_do_not_blow_up_the_interval():
    for day in range(5):
        night(day, rows_of(day))
    rows = rows_of(5)
    before, written = night(5, rows, is_labelled=False)
    is_wrong = written.prediction != rows.label
    unlucky = pd.concat([rows[is_wrong][:2], rows[~is_wrong][:3]])
    dshift.score("5.parquet", unlucky[["id", "label"]], key="id", history="history")
    after = check_on(6, rows_of(6))
    assert width(after) < 0.2 and after.target_error.estimate == pytest.approx(before.target_error.estimate, abs=0.02)


def test_labels_that_refute_a_predecessor_count_until_a_model_has_learned_them():
    def late(day, rows):
        rows.drop(columns="label").to_parquet(f"batch-{day}.parquet")
        dshift.load("run").write_predictions(
            f"batch-{day}.parquet", f"{day}.parquet", keep="id", history="history", date=date_of(day)
        )
        return lambda: dshift.score(
            f"{day}.parquet", rows[["id", "label"]], key="id", history="history", out=f"late-{day}.parquet"
        )

    deliveries = [late(0, rows_of(0)), late(1, rows_of(1, slope=0.0))]
    deliveries[0]()
    dshift.update("run", "late-0.parquet")
    assert check_on(2, rows_of(2)).target_error.estimate < 0.2
    deliveries[1]()
    assert check_on(2, rows_of(2)).target_error.estimate > 0.35


def test_an_updated_models_labels_age_though_the_history_has_none():
    model = dshift.update("run", rows_of(0))
    checks = [model.check(rows_of(day), history="history", date=date_of(day)) for day in (1, 2, 3, 9)]
    assert [check.evidence.age for check in checks] == [1, 2, 3, 9] and width(checks[-1]) > 2 * width(checks[0])


def test_respelled_labels_spoil_neither_the_estimate_nor_its_interval():
    night(0, rows_of(0))
    rows = rows_of(1)
    night(1, rows.assign(label=np.where(rows.label, "Y", "N")))
    check = check_on(2, rows_of(2))
    assert check.target_error.estimate < 0.2 and width(check) < 0.2


def test_label_shift_still_shows_once_there_are_labels():
    night(0, rows_of(0))
    rows = rows_of(1, 3000)
    rows = rows[rows.label | (rows.index % 10 == 0)]
    check = check_on(1, rows)
    assert check.status == "drifted" and check.shares[1].estimate == pytest.approx(rows.label.mean(), abs=0.04)


def test_tiny_batches_stop_accepting_rows_that_their_labels_refute():
    accepted = [night(day, rows_of(day, 28, slope=0.0), accept=0.9)[1].accepted.mean() for day in range(6)]
    assert accepted[0] > 0.5 and accepted[-1] < 0.1
