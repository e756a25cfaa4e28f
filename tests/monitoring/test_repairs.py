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


@pytest.mark.extended
def test_a_repaired_row_does_not_depend_on_its_batch_or_on_the_value_that_is_avoided(model, tmp_path):
    batch = with_fault(BATCH, "bad join")
    realigned = pickle.loads(pickle.dumps(model.realign(batch)))
    proba = realigned.predict_proba(batch)
    np.testing.assert_allclose(realigned.predict_proba(batch[5:9].assign(income=1.0)), proba[5:9], atol=1e-6)
    reasons = realigned.predict_frame(batch[:20], explain=2)
    assert reasons.reason_1.notna().all() and not reasons.reason_1.str.startswith("income").any()
    assert np.isfinite(realigned.transform(batch[:5])).all() and realigned.neighbors(batch[:5], 2).shape == (5, 2)


@pytest.mark.extended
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
@pytest.mark.extended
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


@pytest.mark.extended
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
@pytest.mark.extended
def test_a_job_on_a_broken_batch_writes_the_repaired_predictions_and_exits_3(realign, run, model, tmp_path):
    with_fault(BATCH, "cents").to_csv(tmp_path / "batch.csv", index=False)
    job = f'[predict]\nrun = "{run}"\ninput = "batch.csv"\nout = "p.parquet"\naccept = 0.9\nrealign = {realign}\n'
    (tmp_path / "job.toml").write_text(job)
    done = helpers.dshift("run", "job.toml", status=3, cwd=tmp_path)
    written = pd.read_parquet(tmp_path / "p.parquet")
    assert np.mean(written.prediction == model.predict(BATCH)) > 0.99 and not written.accepted.any()
    assert "undo the change in `income`, by multiplying it by 0.01" in done.stdout + done.stderr


@pytest.mark.extended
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


def lone_step(seed, level=0.0):
    """`x` really moves by `level`, and depends on no other column."""
    x, z = np.random.default_rng(seed).normal(size=(2, 1500))
    return pd.DataFrame({"x": x + level, "z": z, "label": x + level + z / 3 > 0, "month": seed})


@pytest.mark.extended
def test_a_step_that_may_be_real_is_left_alone_unless_it_leaves_the_range_and_the_interval_allows_for_that(tmp_path):
    model = dshift.select(pd.concat(map(lone_step, range(5))), "label", time="month", out=tmp_path / "run")
    for level, is_repaired in ((1.5, False), (5, True)):
        batch = lone_step(9, level)
        check = model.write_predictions(batch, tmp_path / "p.parquet").check
        error = np.mean(pd.read_parquet(tmp_path / "p.parquet").prediction != batch.label)
        assert check.status == "broken" and check.columns[0].may_be_drift and check.target_error.high > error
        assert bool(check.repairs) == is_repaired and (is_repaired or error < 0.05)


@pytest.mark.extended
def test_one_category_that_overtakes_another_is_not_renumbered():
    def rows(seed, shares):
        rng = np.random.default_rng(seed)
        channel = rng.choice(["web", "shop", "app", "phone"], 2000, p=shares)
        return pd.DataFrame({"channel": channel, "z": rng.normal(size=2000)}), channel == "web"

    model = dshift.ShiftClassifier().fit(*rows(0, [0.5, 0.25, 0.1, 0.15]))
    batch, labels = rows(1, [0.1, 0.25, 0.5, 0.15])
    assert model.check(batch).status == "drifted" and model.realign(batch).score(batch, labels) > 0.99


@pytest.mark.extended
def test_a_held_repair_outlasts_drift_and_new_blanks_but_not_its_fault(model, tmp_path):
    def swapped(rows):
        return rows.assign(income=rows.rent, rent=rows.income)

    def error(model, rows):
        model.write_predictions(rows, tmp_path / "p.parquet")
        return np.mean(pd.read_parquet(tmp_path / "p.parquet").prediction != rows.label.to_numpy())

    selected = dshift.select(SOURCE, "label", target=swapped(BATCH), ignore=["id"], out=tmp_path / "run")
    later = loans(6000, 2)
    richer = later[later.income > 55]
    assert error(selected, swapped(richer)) < error(model, richer) + 0.03
    assert error(selected, swapped(later).assign(rent=lambda rows: rows.rent.mask(rows.index % 4 == 0))) < 0.25

    without = model.realign(with_fault(BATCH, "bad join"))
    assert without.check(later).columns[0].fault == "reverted" and without.realign(later).result.repairs == []
    assert error(without, later) < error(model, later) + 0.01


@pytest.mark.extended
def test_another_unit_in_every_sum_of_money_and_one_beside_blanks_are_undone(model):
    in_cents = BATCH.assign(**{name: 100 * BATCH[name] for name in ("income", "limit", "rent")})
    sound = brier(model.predict_proba(BATCH), BATCH)
    assert brier(model.realign(in_cents).predict_proba(in_cents), BATCH) < sound + 0.006
    with_gaps = with_fault(with_fault(BATCH, "some blank"), "cents")
    (repair,) = model.realign(with_gaps).result.repairs
    assert (repair.action, repair.avoided_share) == ("undone", 0.25)


@pytest.mark.extended
def test_a_bad_join_of_half_the_columns_is_broken_and_its_interval_holds():
    def rows(seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 10))
        return X, X[:, 0] + X[:, 9] > 0

    model = dshift.ShiftClassifier().fit(*rows(0))
    batch, labels = rows(1)
    batch[:, :5] = np.roll(batch[:, :5], 1, axis=0)
    check = model.realign(batch).check(batch)
    assert (check.status, check.columns[0].fault) == ("broken", "unrelated")
    assert check.target_error.high > 1 - model.score(batch, labels)


def test_the_imputers_draws_follow_the_true_conditional_distribution():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    imputer = Imputer.fit(x + rng.normal(size=4000), 0, x[:, None], np.zeros(1, int))
    proba = imputer.bin_proba(np.full((2000, 1), 1.0))
    draws = imputer.draw(proba, rng.random(2000), rng.integers(imputer.donors.shape[1], size=2000))
    assert draws.mean() == pytest.approx(1, abs=0.2) and draws.std() == pytest.approx(1, abs=0.15)
