"""`broken` means a broken feed: a step that has no precedent, and that no other population explains."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.sparse.csgraph import minimum_spanning_tree

import dshift
from dshift.methods.novelty_detection import KnownBatches
from dshift.monitor import distances
from dshift.monitor.distributions import Distribution
from tests.monitoring.loans import loans, with_fault
from tests.updating.random_histories import JOB, run_night

MONDAY = datetime.date(2030, 3, 4)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    loans(3000).to_parquet(folder / "source.parquet")
    dshift.select(folder / "source.parquet", "label", ignore=["id"], out=folder / "run")
    return folder / "run"


@pytest.fixture(autouse=True)
def model(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dshift.load(shutil.copytree(first, "run"))


def checked(model, batches):
    """Checks a batch a day from a Monday on, and returns each one's faults that break it."""
    checks = [
        model.check(rows, history="history", date=MONDAY + datetime.timedelta(day)) for day, rows in enumerate(batches)
    ]
    return [[finding.fault for finding in check.columns if finding.status == "broken"] for check in checks]


@pytest.mark.parametrize("seed", range(10))
def test_novelty_is_the_nearest_distance_against_twice_the_spanning_trees_longest_edge(seed):
    *domains, batch = np.random.default_rng(seed).standard_cauchy(7)
    longest = minimum_spanning_tree(np.abs(np.subtract.outer(domains, domains))).max()
    for value in (batch, max(domains) + 1.9 * longest, max(domains) + 2.1 * longest):
        nearest = np.abs(value - np.array(domains)).min()
        found = KnownBatches(domains[:1], [domains]).novelty(value, lambda a, b: abs(a - b), floor=0)
        assert found == (nearest if nearest > 2 * longest else 0)


@pytest.mark.parametrize("seed", range(10))
def test_the_distance_of_compressed_distributions_is_scipys_less_its_critical_value(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.gamma(rng.uniform(1, 3), size=3000).round(seed % 3) for _ in range(2))
    expected = max(0, stats.ks_2samp(a, b).statistic - 1.36 * np.sqrt(2 / 3000))
    assert distances.shift(Distribution.of(a, False), Distribution.of(b, False)) == pytest.approx(expected, abs=0.012)


def test_with_one_domain_another_population_is_drifted_and_the_models_owner_is_told(model):
    rows = loans(6000, 1)
    for batch in (rows[rows.income > 60], rows[rows.plan == "basic"], loans(1000, 2, growth=1.6), rows[rows.label]):
        check = model.check(batch)
        assert check.status == "drifted" and "owns the model" in check.notes[0] and "dshift update" in check.notes[0]
    assert "The feed is sound, and the model is stale" in model.check(rows[rows.income > 60]).notes[0]
    assert "owns the feed" in model.check(with_fault(rows, "blank")).notes[0] and not model.check(rows).notes


@pytest.mark.extended
def test_growth_is_never_broken_however_far_it_goes_and_a_step_amid_it_is(model):
    nights = [loans(500, day + 1, growth=1.08**day) for day in range(32)]
    nights[30] = nights[30].assign(income=2 * nights[30].income)
    assert checked(model, nights) == [[]] * 30 + [["rescaled"], []]


@pytest.mark.parametrize("fault", ["some blank", "bad join", "cents"])
@pytest.mark.extended
def test_a_broken_night_never_becomes_the_norm_without_labels(fault, model):
    broken = {3, 4, 5, 10, 11}  # the last two are a week after the first
    nights = [with_fault(loans(800, day + 1), fault) if day in broken else loans(800, day + 1) for day in range(12)]
    assert [bool(faults) for faults in checked(model, nights)] == [day in broken for day in range(12)]


@pytest.mark.extended
def test_a_quiet_sunday_is_broken_at_most_once_and_a_short_wednesday_always(model):
    sizes = [60 if day % 7 == 6 or day == 16 else 500 for day in range(22)]
    found = checked(model, [loans(size, day + 1) for day, size in enumerate(sizes)])
    assert {day: faults for day, faults in enumerate(found) if faults} == {6: ["short"], 16: ["short"]}


@pytest.mark.parametrize("name", ["month", "day_of_week", "fiscalQuarter"])
@pytest.mark.extended
def test_a_batch_may_hold_one_value_of_a_part_of_a_date(name, tmp_path):
    def rows(count, seed, values):
        table = loans(count, seed)
        part = np.random.default_rng(seed).choice(values, count)
        return table.assign(**{name: part}, label=table.label ^ (part > 2))

    model = dshift.select(rows(1500, 0, [1, 2, 3, 4]), "label", ignore=["id"], out=tmp_path / "dated")
    assert checked(model, [rows(400, day + 1, [1 + day // 5]) for day in range(7)]) == [[]] * 7


@pytest.mark.parametrize(("name", "values"), [("hours_per_week", (10, 61)), ("tenure", (1, 13))])
@pytest.mark.extended
def test_a_column_that_only_looks_like_a_date_is_still_checked_for_gross_faults(name, values, tmp_path):
    cells = np.random.default_rng(0).integers(*values, size=1500)
    rows = loans(1500).assign(**{name: cells}, label=cells > np.mean(values))
    model = dshift.select(rows, "label", ignore=["id"], out=tmp_path / "undated")
    assert [model.check(rows.assign(**{name: bad})).status for bad in (-999, 100 * cells)] == ["broken", "broken"]


def test_a_repeat_is_found_by_its_rows_and_a_snapshot_of_the_same_customers_is_none(model):
    rows = loans(20_000, 1)
    again = pd.concat([rows[200:], loans(300, 2)]).sample(frac=1, random_state=0).assign(id=0, loaded="today")
    assert checked(model, [rows, loans(20_000, 3), again]) == [[], [], ["stale"]]

    shutil.rmtree("history")
    snapshots = [rows[600 * day : 600 * day + 2000] for day in (0, 1, 2, 3, 3)]
    assert checked(model, [each.assign(id=day) for day, each in enumerate(snapshots)]) == [[]] * 4 + [["stale"]]


@pytest.mark.extended
def test_rows_of_a_few_categories_are_alike_by_chance_unless_their_counts_are_too(tmp_path):
    def rows(seed):
        table = pd.DataFrame(np.random.default_rng(seed).integers(4, size=(1500, 3)), columns=list("abc"))
        return table.assign(label=table.sum(axis=1) > 4)

    model = dshift.select(rows(0), "label", out=tmp_path / "few")
    assert checked(model, [*map(rows, range(1, 7)), rows(2).assign(loaded=1)]) == [[]] * 6 + [["stale"]]


def job_nights(batches):
    """Runs a job that learns each night's labels on the next, and returns each night's status and error."""
    gates = '[gates]\nstatus = ["ok", "drifted", "broken"]\n'
    Path("job.toml").write_text(JOB.format(input="{date}.csv", labels="labels.csv") + gates)
    outcomes = []
    for day, rows in enumerate(batches):
        date = str(MONDAY + datetime.timedelta(day))
        rows.drop(columns="label").to_csv(f"{date}.csv", index=False)
        status = run_night(date)["status"]
        (written,) = map(pd.read_parquet, Path().glob(f"*/{date}.parquet"))
        outcomes.append((status, np.mean(written.prediction != rows.label)))
        rows[["id", "label"]].to_csv("labels.csv", index=False)
    return outcomes


@pytest.mark.extended
def test_a_lasting_change_of_unit_becomes_the_norm_and_no_night_is_predicted_in_the_wrong_one():
    in_cents = [with_fault(loans(800, day), "cents") for day in range(2, 9)]
    statuses, errors = zip(*job_nights([loans(800, 1), *in_cents, loans(800, 9)]), strict=True)
    assert statuses[:3] == ("ok", "broken", "broken") and "broken" not in statuses[3:-1] and statuses[-1] == "broken"
    assert max(errors) < 0.22


@pytest.mark.parametrize("cell", [np.inf, "#DIV/0!"])
@pytest.mark.extended
def test_a_few_bad_cells_cost_only_their_rows_and_many_break_the_column(cell, model):
    def with_cells(rows, period):
        return rows.assign(income=rows.income.astype(object).mask(rows.index % period == 3, cell))

    rows = loans(1000, 1)
    for period, count, status in ((500, 2, "ok"), (4, 250, "broken")):
        with_cells(rows, period).to_csv("batch.csv", index=False)
        done = model.write_predictions("batch.csv", "p.parquet")
        assert done.status == model.check("batch.csv").status == status
        assert f"{count} cells of 'income' held no finite number" in str(done.check.notes) and "row 4" in str(
            done.warnings
        )
        is_sound = rows.index % period != 3
        assert (pd.read_parquet("p.parquet").prediction == model.predict(rows))[is_sound].all()

    # A new class makes the update select afresh, with those rows in its source.
    late = with_cells(rows, 500).assign(label=rows.label.mask(rows.age > 70, False))
    late.astype({"income": str} if isinstance(cell, str) else {"income": float}).to_parquet("late.parquet")
    loans(2000, 5).to_parquet("other.parquet")
    updated = dshift.update("run", "late.parquet", source="other.parquet")
    assert updated.result.rows["source"] > 2500 and updated.result.importances[0].name == "income"
