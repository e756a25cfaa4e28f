"""A bad column is undone or done without, by `realign`, `select`, `predict` and a job alike."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import dshift
from dshift.methods.multiple_imputation import Imputer
from tests import helpers
from tests.monitoring.loans import FAULTS, brier, loans, with_fault

SOURCE = loans(4000)
BATCH = loans(2000, 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dshift.select(SOURCE, "label", ignore=["id"], out=(folder := tmp_path_factory.mktemp("run")))
    return folder


@pytest.fixture(scope="module")
def model(run):
    return dshift.load(run)


def fitted_without(name):
    """Returns the batch's probabilities under logistic regression that never had the column."""
    table = pd.get_dummies(pd.concat([SOURCE, BATCH]).drop(columns=["id", "label", name]), dtype=float)
    table = (table - table.mean()) / table.std()
    return LogisticRegression().fit(table[: len(SOURCE)], SOURCE.label).predict_proba(table[len(SOURCE) :])


@pytest.mark.parametrize("fault", FAULTS)
def test_realign_repairs_each_fault_and_estimates_what_it_then_gives(fault, model):
    (name, _, action), batch = FAULTS[fault], with_fault(BATCH, fault)
    realigned = model.realign(batch)
    (repair,) = realigned.result.repairs
    assert (repair.name, repair.action) == (name, action) and f"`{name}`" in repair.what
    assert realigned.result.avoided_columns == ([name] if action == "avoided" else [])

    expected = model.predict_proba(BATCH)
    if action == "avoided":
        is_faulty = (batch[name] != BATCH[name]).to_numpy() | (fault == "stuck category")
        expected = np.where(is_faulty[:, None], fitted_without(name), expected)
    assert brier(realigned.predict_proba(batch), BATCH) < brier(expected, BATCH) + 0.006

    check, error = realigned.check(batch), np.mean(realigned.predict(batch) != BATCH.label)
    assert (check.status, check.columns[0].name) == ("broken", name) and model.check(batch).status == "broken"
    assert check.target_error.estimate == pytest.approx(error, abs=0.03)
    assert realigned.result.target_error.estimate == pytest.approx(error, abs=0.03)


def test_a_sound_batch_is_not_repaired_and_a_round_factor_is_undone_exactly(model):
    sound = model.realign(BATCH)
    assert sound.result.repairs == [] == sound.result.avoided_columns == model.result.avoided_columns
    in_cents = with_fault(BATCH, "cents")
    np.testing.assert_allclose(model.realign(in_cents).predict_proba(in_cents), sound.predict_proba(BATCH), atol=0.02)


def test_a_repaired_row_does_not_depend_on_its_batch_or_on_the_value_that_is_avoided(model, tmp_path):
    batch = with_fault(BATCH, "bad join")
    realigned = pickle.loads(pickle.dumps(model.realign(batch)))
    proba = realigned.predict_proba(batch)
    np.testing.assert_allclose(realigned.predict_proba(batch[5:9].assign(income=1.0)), proba[5:9], atol=1e-6)
    reasons = realigned.predict_frame(batch[:20], explain=2)
    assert reasons.reason_1.notna().all() and not reasons.reason_1.str.startswith("income").any()
    assert np.isfinite(realigned.transform(batch[:5])).all() and realigned.neighbors(batch[:5], 2).shape == (5, 2)


def test_two_bad_columns_swapped_ones_and_an_absent_one_are_repaired(model):
    both = with_fault(with_fault(BATCH, "cents"), "recoded")
    realigned = model.realign(both)
    assert {each.name: each.action for each in realigned.result.repairs} == {"income": "undone", "plan": "avoided"}
    assert brier(realigned.predict_proba(both), BATCH) < brier(fitted_without("plan"), BATCH) + 0.006

    swapped = BATCH.assign(income=BATCH.rent, rent=BATCH.income)
    assert (
        brier(model.realign(swapped).predict_proba(swapped), BATCH) < brier(model.predict_proba(BATCH), BATCH) + 0.006
    )

    absent = BATCH.drop(columns="income")
    with pytest.warns(UserWarning, match="no column 'income'"):
        assert (
            brier(model.realign(absent).predict_proba(absent), BATCH) < brier(fitted_without("income"), BATCH) + 0.006
        )


@pytest.mark.parametrize("fault", ["blank", "bad join", "cents", "renumbered"])
def test_select_makes_the_same_choice_for_such_a_target(fault, model, tmp_path):
    target = with_fault(BATCH, fault)
    selected = dshift.select(SOURCE, "label", target=target, ignore=["id"], out=tmp_path)
    realigned = model.realign(target)
    assert [(each.name, each.action) for each in selected.result.repairs] == [FAULTS[fault][::2]]
    assert selected.result.repairs[0].what in selected.result.warnings
    assert (
        brier(dshift.load(tmp_path).predict_proba(target), BATCH) < brier(realigned.predict_proba(target), BATCH) + 0.01
    )
    assert selected.result.target_error.estimate == pytest.approx(
        np.mean(selected.predict(target) != BATCH.label), abs=0.04
    )


def test_a_stored_repair_is_dropped_once_the_feed_is_fixed_and_an_update_outgrows_it(tmp_path):
    model = dshift.select(SOURCE, "label", target=with_fault(BATCH, "cents"), ignore=["id"], out=tmp_path / "run")
    later = loans(1000, 2)
    assert model.check(with_fault(later, "cents")).status == "ok"
    check = model.check(later)
    assert (check.status, check.columns[0].fault) == ("drifted", "reverted")
    assert check.target_error.high > np.mean(model.predict(later) != later.label) > 0.3
    written = model.write_predictions(later, tmp_path / "p.parquet")
    assert (
        np.mean(pd.read_parquet(tmp_path / "p.parquet").prediction != later.label) < 0.2 and not written.check.repairs
    )
    assert np.mean(dshift.update(tmp_path / "run", later).predict(loans(1000, 3)) != loans(1000, 3).label) < 0.2


@pytest.mark.parametrize("realign", ["true", "false"])
def test_a_job_on_a_broken_batch_writes_the_repaired_predictions_and_exits_3(realign, run, model, tmp_path):
    with_fault(BATCH, "cents").to_csv(tmp_path / "batch.csv", index=False)
    job = f'[predict]\nrun = "{run}"\ninput = "batch.csv"\nout = "p.parquet"\naccept = 0.9\nrealign = {realign}\n'
    (tmp_path / "job.toml").write_text(job)
    done = helpers.dshift("run", "job.toml", status=3, cwd=tmp_path)
    written = pd.read_parquet(tmp_path / "p.parquet")
    assert np.mean(written.prediction == model.predict(BATCH)) > 0.99 and not written.accepted.any()
    assert "undo the change in `income`, by multiplying it by 0.01" in done.stdout + done.stderr


def test_an_estimators_result_says_what_its_realigned_copy_does_without():
    columns = ["income", "limit", "rent", "plan"]
    fitted = dshift.ShiftClassifier().fit(SOURCE[columns], SOURCE.label)
    realigned = fitted.realign(with_fault(BATCH, "blank")[columns])
    assert realigned.result_.avoided_columns == ["income"] and fitted.result_.avoided_columns == []
    assert realigned.result_.target_error.estimate > fitted.result_.target_error.estimate + 0.05


def test_an_exempt_column_is_left_as_it_is(model, tmp_path):
    batch = with_fault(BATCH, "cents")
    done = model.write_predictions(batch, tmp_path / "p.parquet", exempt=["income"])
    assert not done.check.repairs and (pd.read_parquet(tmp_path / "p.parquet").prediction == model.predict(batch)).all()


@pytest.mark.parametrize("width", [1, 2])
def test_label_shift_in_the_only_telling_columns_is_never_taken_for_a_fault(width):
    def rows(seed, prior, count):
        rng = np.random.default_rng(seed)
        labels = (rng.random(count) < prior).astype(int)
        return rng.normal(size=(count, 5)) + 2.5 * np.eye(5)[labels] * (np.arange(5) < width), labels

    (X, y), (batch, _) = rows(0, 0.15, 3000), rows(1, 0.85, 1500)
    model = dshift.ShiftClassifier().fit(X, y, domains=np.arange(3000) % 6)
    assert model.check(batch).status == "drifted" and model.realign(batch).result_.repairs == []


def test_the_interval_allows_that_a_lone_step_may_have_been_real(tmp_path):
    def rows(seed, level=0.0):
        x, z = np.random.default_rng(seed).normal(size=(2, 1500))
        return pd.DataFrame({"x": x + level, "z": z, "label": x + level + z / 3 > 0, "month": seed})

    model = dshift.select(pd.concat(map(rows, range(5))), "label", time="month", out=tmp_path / "run")
    batch = rows(9, level=1.5)
    check = model.write_predictions(batch, tmp_path / "p.parquet").check
    error = np.mean(pd.read_parquet(tmp_path / "p.parquet").prediction != batch.label)
    assert check.status == "broken" and check.columns[0].may_be_drift and check.target_error.high > error


def test_the_imputers_draws_follow_the_true_conditional_distribution():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    imputer = Imputer.fit(x + rng.normal(size=4000), 0, x[:, None], np.zeros(1, int))
    proba = imputer.bin_proba(np.full((2000, 1), 1.0))
    draws = imputer.draw(proba, rng.random(2000), rng.integers(imputer.donors.shape[1], size=2000))
    assert draws.mean() == pytest.approx(1, abs=0.2) and draws.std() == pytest.approx(1, abs=0.15)
