"""`diagnose` against planted causes, and its methods against answers that are known."""

import json
import shutil

import numpy as np
import pytest

import dshift
from benchmarks.accuracy.planted_causes import CASES, simulate
from dshift.methods.shift_decomposition import Mistakes, decompose_error_change
from dshift.methods.subgroup_discovery import find_segments
from tests.helpers import ROOT
from tests.helpers import dshift as command

SOURCE = simulate(6000, 0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dshift.select(SOURCE, "label", scores={1: "score"}, out=(folder := tmp_path_factory.mktemp("diagnosed") / "run"))
    return folder


@pytest.fixture(scope="module")
def model(run):
    return dshift.load(run)


def independent(is_wrong):
    return Mistakes(is_wrong, np.ones(len(is_wrong)), np.arange(len(is_wrong)))


@pytest.mark.parametrize("case", CASES)
def test_a_planted_cause_column_or_segment_is_found_for_both_models(model, case):
    cause, column, segment = CASES[case]
    rows = simulate(4000, 1, case)
    result = model.diagnose(rows)
    assert result.error.value == pytest.approx(np.mean(model.predict(rows) != rows.label))
    assert result.monitored.error.value == pytest.approx(np.mean((rows.score > 0.5) != rows.label))
    for diagnosis in (result, result.monitored):
        change = diagnosis.error_change
        assert change.total == pytest.approx(change.covariate_shift + change.concept_shift + change.unsupported)
        assert change.total == pytest.approx(diagnosis.error.value - diagnosis.baseline_error.value)
        if cause:
            assert change[cause] >= 0.8 * change.total > 0
        if column:
            assert diagnosis.columns[0].name == column
            assert max(diagnosis.columns, key=lambda each: each.distance).name == "decoy"
        if segment:
            assert set(diagnosis.segments[0].columns) == segment
        if not (cause or column):
            assert diagnosis.segments == [] and not diagnosis.has_risen() and diagnosis.unsupported_share < 0.01
        if case in ("no change", "covariate shift", "concept drift"):
            assert diagnosis.retraining.would_help == (case == "concept drift")


def test_a_segments_rule_selects_the_rows_that_it_reports(model):
    rows = simulate(4000, 2, "segment of two columns")
    segment = model.diagnose(rows).segments[0]
    inside = rows.query(segment.rule.replace("region is north", "region == 'north'"))
    assert (segment.rows, segment.error) == (len(inside), pytest.approx(np.mean(model.predict(inside) != inside.label)))
    assert 53 <= inside.age.min() <= 58


def test_the_intervals_hold_as_often_as_they_say():
    held = []
    for seed in range(300):
        rng = np.random.default_rng(seed)
        is_hard, is_hard_now = rng.random(1500) < 0.2, rng.random(1000) < 0.5
        is_new = rng.random(1000) < 0.1
        source = independent(rng.random(1500) < 0.1 + 0.3 * is_hard)
        target = independent(rng.random(1000) < np.where(is_new, 0.56, 0.15 + 0.3 * is_hard_now))
        ratios = np.where(is_hard, 0.5 / 0.2, 0.5 / 0.8)
        parts = decompose_error_change(source, target, ratios, ~is_new, (np.full(1500, 0.3), np.full(1000, 0.3)))
        truths = (0.166, 0.9 * 0.09, 0.9 * 0.05, 0.1 * 0.4)
        held.append([part.low <= truth <= part.high for part, truth in zip(parts, truths, strict=True)])
    assert np.mean(held, axis=0) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("copies", [1, 10])
def test_no_segment_is_named_where_hard_rows_stay_hard_or_all_get_worse(copies):
    named = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        cells = np.repeat(rng.normal(size=(2, 3000 // copies, 4)), copies, axis=1)
        draws = np.repeat(rng.random((2, 3000 // copies)), copies, axis=1)
        is_wrong = draws < 0.1 + 0.3 * (cells[:, :, 0] > 1) + np.array([[0], [0.1 * (seed % 2)]])
        source, target = (Mistakes(own, np.ones(3000), np.arange(3000) // copies) for own in is_wrong)
        named += bool(find_segments(tuple(cells), np.zeros(4, int), source, target, np.ones(3000, bool)))
    assert named <= 3


@pytest.mark.extended
def test_rows_that_an_update_has_learned_do_not_flatter_the_model(run, model, tmp_path):
    rows = simulate(3000, 3, "concept drift")
    updated = dshift.update(shutil.copytree(run, tmp_path / "run"), rows)
    result = updated.diagnose(rows)
    assert "as it was selected" in result.warnings[0] and result.error_change == model.diagnose(rows).error_change
    later = simulate(3000, 4, "concept drift")
    result = updated.diagnose(later)
    assert result.error.value == pytest.approx(np.mean(updated.predict(later) != later.label))
    assert result.monitored.error_change.concept_shift > 0.2


def test_a_review_queue_is_weighted_to_stand_for_its_batch(model):
    rows = simulate(20_000, 5)
    queue = rows.join(model.predict_frame(rows, review=3000)[["review", "review_weight"]]).query("review")
    assert np.mean(model.predict(queue) != queue.label) > 0.2
    assert model.diagnose(queue).error.value == pytest.approx(np.mean(model.predict(rows) != rows.label), abs=0.02)


def test_sample_weights_count_on_both_sides(tmp_path):
    source, rows = (each.assign(w=np.where(each.load > 0.5, 8.0, 1.0)) for each in (SOURCE, simulate(4000, 7)))
    model = dshift.select(source, "label", weight="w", out=tmp_path)
    result = model.diagnose(rows)
    assert result.error.value == pytest.approx(np.average(model.predict(rows) != rows.label, weights=rows.w))
    assert abs(result.error_change.total) < 0.03 and result.segments == result.warnings == []
    assert "weighted by 'w'" in model.diagnose(rows.drop(columns="w")).warnings[0]


@pytest.mark.parametrize(
    ("column", "change"), [("score", lambda x: 1 - x), ("score", lambda x: 100 * x), ("x0", np.nan)]
)
def test_a_broken_feed_is_named_before_any_cause(model, column, change):
    rows = simulate(2000, 8)
    warning = model.diagnose(rows.assign(**{column: change(rows[column]) if callable(change) else change})).warnings[0]
    assert "feed may be at fault" in warning and f"`{column}`" in warning


def test_the_command_reads_a_csv_with_blank_labels_and_writes_only_over_its_own_page(run, model, tmp_path):
    rows = simulate(1500, 6, "concept drift")
    rows.assign(label=rows.label.astype("Int64").mask(rows.index >= 1000)).to_csv(tmp_path / "late.csv", index=False)
    words = ["diagnose", run, "late.csv", "--out"]
    printed = json.loads(command(*words, "why.html", "--json", cwd=tmp_path).stdout)
    assert printed["rows"] == 1000 and printed["error"] == pytest.approx(model.diagnose(rows[:1000]).error)
    assert "concept drift" in command(*words, "why.html", cwd=tmp_path).stdout
    assert "page of a run" in command(*words, run / "report.html", cwd=tmp_path, status=2).stderr
    assert "ends in .html" in command(*words, "late.csv", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (SOURCE[:10], "has 10 labelled rows"),
        (SOURCE.drop(columns="label"), "label"),
        (SOURCE.assign(label="x"), "Spell"),
    ],
)
def test_rows_that_cannot_be_diagnosed_are_refused(model, rows, message):
    with pytest.raises(dshift.InputError, match=message):
        model.diagnose(rows)


def test_a_model_of_an_earlier_release_says_that_it_has_no_baseline():
    with pytest.raises(dshift.InputError, match="Select again"):
        dshift.load(ROOT / "tests/stored/0.6/pooled/run").diagnose(SOURCE)
