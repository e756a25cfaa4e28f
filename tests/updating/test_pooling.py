"""An update pools its candidates by their risk on the newest labels."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import dshift
from dshift.data.files.location import Location
from dshift.data.store.models import load_model
from dshift.data.store.runs import RunFolder
from dshift.methods.log_linear_pooling import fit_log_linear_pool, refit_intercepts
from tests import helpers


def rows_of(seed, count=800, offset=0.0, turn=0.0, drift=0.0):
    """The log odds follow a direction that `turn` rotates from `a` to `b`. `drift` moves only what is measured."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 3)), columns=list("abc"))
    chance = expit(3 * (np.cos(turn) * table.a + np.sin(turn) * table.b) + offset)
    return table.assign(a=table.a + drift, chance=chance, label=rng.random(count) < chance)


def miss(model, table):
    """The mean distance from the true probabilities."""
    return np.mean(abs(model.predict_proba(table)[:, 1] - table.chance))


def files_of(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    rows_of(0, 6000).to_parquet(folder / "source.parquet")
    dshift.select(folder / "source.parquet", "label", ignore=["chance"], out=folder / "selected")
    dshift.update(shutil.copytree(folder / "selected", folder / "run"), rows_of(1))
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first / "run", tmp_path / "run")


def test_the_pool_equals_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(size=(2, 100_000))
    labels = (rng.random(100_000) < expit(0.5 * log_odds[0] + 1.2 * log_odds[1] - 1)).astype(int)
    weights = rng.uniform(0.5, 2, len(labels))
    proba = np.stack([expit(-log_odds), expit(log_odds)], axis=2)
    pool = fit_log_linear_pool(proba, labels, weights, np.array([1.0, 0.0]))
    plain = LogisticRegression(C=1e6).fit(log_odds.T, labels, sample_weight=weights)
    np.testing.assert_allclose(pool(proba), plain.predict_proba(log_odds.T), atol=0.03)  # but for the smoothing

    only_positives_doubled = refit_intercepts(pool, proba, labels, weights * (1 + labels))
    assert np.array_equal(only_positives_doubled.weights, pool.weights)
    assert np.diff(only_positives_doubled.intercepts - pool.intercepts) == pytest.approx(np.log(2), abs=0.02)


def test_label_shift_is_followed_in_one_night_without_a_new_selection(run):
    later = rows_of(9, offset=2.0)
    before = dshift.load(run)
    updated = dshift.update(run, rows_of(2, offset=2.0))
    assert updated.result.update_.reselected is None and updated.result.selected == before.result.selected
    assert miss(updated, later) < 0.4 * miss(before, later)
    assert updated.result.baseline_error == before.result.baseline_error != before.result.target_error.estimate


def test_under_gradual_concept_drift_the_weight_moves_to_the_maps_of_recent_rows(run):
    for night in range(1, 6):
        model = dshift.update(run, rows_of(10 + night, turn=0.25 * night))
    weights = {candidate.name: candidate.weight for candidate in model.result.update_.pool}
    assert sum(weight for name, weight in weights.items() if "recent" in name) > 0.8 * sum(weights.values())
    assert miss(model, rows_of(9, turn=1.25)) < 0.1
    assert len(model.result.earlier) == 5 and model.result.earlier[-1] == model.result.update_.base
    for _ in range(5):
        model = dshift.rollback(run)
    assert "update" not in model.result and len(list(run.glob("labels/*/*/set-aside-rollback.json"))) == 6


def test_a_pool_ignores_noise_keeps_each_row_independent_and_rolls_back_exactly(run):
    later = rows_of(9)
    before = dshift.load(run)
    noise = rows_of(2).assign(label=np.random.default_rng(0).random(800) < 0.5)
    assert dshift.update(run, noise).result == before.result
    updated = dshift.update(run, [rows_of(3).assign(label=noise.label), rows_of(4)])  # sound labels follow more noise
    assert len(updated.result.update_.labels) == 2 and miss(updated, later) < 0.06
    np.testing.assert_array_equal(updated.predict_proba(later[5:8]), updated.predict_proba(later)[5:8])
    np.testing.assert_array_equal(dshift.rollback(run).predict_proba(later), before.predict_proba(later))


def test_corrected_labels_are_pooled_in_place_of_the_wrong_ones(run):
    sound = rows_of(2, 2000)
    later = rows_of(9)
    misled = dshift.update(run, sound.assign(label=sound.label | (sound.index % 3 == 0)))
    corrected = dshift.update(run, pd.concat([sound, rows_of(3, 100)]))
    assert miss(corrected, later) < 0.06 < miss(misled, later)


def test_realigning_gets_its_own_weights_and_undoes_each_nights_drift(run):
    for night, drift in enumerate((1.5, -1.2, 1.0, -1.5)):
        model = dshift.update(run, rows_of(20 + night, drift=drift))
    later = rows_of(9, drift=1.3)
    realigned = model.realign(later)
    assert miss(realigned, later) < 0.7 * miss(model, later)
    true_error = np.mean(realigned.predict(later) != later.label)
    assert realigned.result.target_error.estimate == pytest.approx(true_error, abs=0.05)
    assert realigned.result.baseline_error == model.result.baseline_error


def test_the_sample_weights_of_late_labels_count(tmp_path):
    rows_of(0, 3000).assign(w=1.0).to_parquet(tmp_path / "source.parquet")
    dshift.select(tmp_path / "source.parquet", "label", ignore=["chance"], weight="w", out=tmp_path / "run")
    late = rows_of(1, 2500)
    late = late[late.label | (late.index % 2 == 0)]
    model = dshift.update(tmp_path / "run", late.assign(w=np.where(late.label, 1.0, 2.0)))
    later = rows_of(9)
    assert "update" in model.result and model.predict_proba(later)[:, 1].mean() == pytest.approx(0.5, abs=0.03)


def test_a_dry_run_says_what_the_update_would_and_changes_no_file(run, tmp_path, caplog):
    dshift.update(run, rows_of(2, 60))  # these wait in the ledger
    rows_of(3, offset=1.0).to_parquet(late := tmp_path / "late.parquet")
    before = files_of(run)
    said = " ".join(helpers.dshift("update", run, late, "--dry-run").stdout.split())
    with caplog.at_level(logging.WARNING, "dshift"):
        assert dshift.update(run, late, dry_run=True).result == dshift.load(run).result
    assert files_of(run) == before and "would take over" in caplog.text
    done = " ".join(helpers.dshift("update", run, late).stdout.split())
    assert said.endswith(done.replace("takes over", "would take over")) and "The weights are" in done


def test_a_flipped_file_is_unlearned_as_soon_as_it_is_corrected(run):
    sound = rows_of(2)
    later = rows_of(9)
    assert miss(dshift.update(run, sound.assign(label=~sound.label)), later) > 0.5
    corrected = dshift.update(run, sound)
    assert miss(corrected, later) < 0.06 and corrected.result.update_.drift is None


@pytest.mark.parametrize("fault", [lambda a: 100 * a, lambda a: a + 5])
def test_rows_with_a_broken_main_column_wait_until_they_come_again(run, fault):
    def broken(seed):
        rows = rows_of(seed)
        return rows.assign(a=fault(rows.a))

    before = dshift.load(run)
    assert dshift.update(run, broken(2)).result == before.result
    lasting = dshift.update(run, broken(3))
    assert len(lasting.result.update_.labels) == 3 and lasting.check(broken(9)).status != "broken"


def test_no_broken_column_keeps_a_model_without_skill_from_following_label_shift(tmp_path):
    def rare(seed, count, prior):
        return rows_of(seed, count).assign(label=np.random.default_rng(100 + seed).random(count) < prior)

    rare(0, 3000, 0.05).to_parquet(tmp_path / "source.parquet")
    dshift.select(tmp_path / "source.parquet", "label", ignore=["chance"], out=tmp_path / "run")
    late = rare(1, 1500, 0.35).assign(a=0.0, b=0.0)
    model = dshift.update(tmp_path / "run", late)
    assert model.predict_proba(late)[:, 1].mean() == pytest.approx(0.35, abs=0.05)


def test_labels_from_before_a_concept_drift_do_not_undo_it(run, tmp_path):
    def scored(day, rows):
        rows = rows.assign(id=1000 * day + np.arange(len(rows)))
        given, out, late = (tmp_path / f"{name}-{day}.parquet" for name in ("batch", "out", "late"))
        rows.drop(columns="label").to_parquet(given)
        dshift.load(run).write_predictions(given, out, keep="id", history=tmp_path / "history", date=f"2030-01-0{day}")
        dshift.score(out, rows[["id", "label"]], key="id", history=tmp_path / "history", out=late)
        return late

    early = scored(1, rows_of(2))
    for day in (2, 3):
        drifted = dshift.update(run, scored(day, rows_of(2 + day, turn=1.5)))
    after = dshift.update(run, early)
    assert after.result.update_.drift == drifted.result.update_.drift and miss(after, rows_of(9, turn=1.5)) < 0.08


def test_the_threshold_sample_is_of_the_updated_model_after_few_labels(first, tmp_path):
    run = shutil.copytree(first / "selected", tmp_path / "run")
    model = dshift.update(run, rows_of(1, 600, offset=3.0))
    sample = load_model(RunFolder(Location.of(run)).model_folder(model.result.fingerprint)).threshold_sample
    quartiles = [0.25, 0.5, 0.75]
    actual = np.quantile(model.predict_proba(rows_of(9, 5000))[:, 1], quartiles)
    assert actual[1] > 0.7 and np.quantile(sample.proba[:, 1], quartiles) == pytest.approx(actual, abs=0.06)


def test_a_run_without_refitted_maps_has_the_threshold_sample_of_its_newest_selection(tmp_path):
    """A k-NN vote on separable classes saturates, and at another probability after each selection."""

    def separable(seed, cause):
        table = rows_of(seed, 300)[list("abc")]
        return table.assign(label=table[cause] > 0)

    run = tmp_path / "run"
    dshift.select(separable(0, "a"), "label", candidates="subsets:1", out=run)
    for night in range(1, 5):
        model = dshift.update(run, separable(night, "b"))
        assert model.result.update_.reselected and len(model.result.update_.labels) == night
        sample = load_model(RunFolder(Location.of(run)).model_folder(model.result.fingerprint)).threshold_sample
        actual = model.predict_proba(separable(9, "b")).max(axis=1)
        assert logit(np.median(sample.proba.max(axis=1))) == pytest.approx(logit(np.median(actual)), abs=0.25)
