"""Faults in a part of a batch, faults of the feed as a whole, and the history's record of them."""

import json

import numpy as np
import pandas as pd
import pytest

import dshift
from tests import helpers

MONTHS = np.array(["jan", "feb", "mar", "apr", "may", "jun", "jul"])
WARMTH = np.array([0, 2, 6, 12, 17, 21, 24])


def bookings(rows, month, seed=0, hotels=("city", "resort", "inn")):
    rng = np.random.default_rng([month, seed])
    wait, price, warmth = rng.gamma(4, 10, rows), rng.lognormal(5, 0.3, rows), rng.normal(WARMTH[month], 4, rows)
    risk = (wait - 40) / 15 + np.log(price / 150) * 4 + (warmth - 5) / 10 + rng.logistic(size=rows) / 2
    table = pd.DataFrame({"wait": wait, "price": price, "warmth": warmth, "month": MONTHS[month], "period": month})
    return table.assign(hotel=rng.choice(hotels, rows), id=np.arange(rows), label=risk > 0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = pd.concat(bookings(900, month) for month in range(4))
    source.iloc[0, 1] = 1e9  # one wild price must not blind the check
    folder = tmp_path_factory.mktemp("run")
    dshift.select(source, "label", domain="hotel", time="period", ignore=["id"], out=folder)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return dshift.load(run)


def test_neither_seasonal_drift_nor_one_outlier_breaks_a_batch(model):
    batch = bookings(1500, 3, seed=1)
    batch.loc[0, "wait"] = 1e6
    assert model.check(batch)["status"] == "ok"
    assert model.check(bookings(1500, 4))["status"] != "broken"


@pytest.mark.parametrize(
    ("fault", "cells"),
    [("blank", lambda _: np.nan), ("stuck", lambda _: 99.0), ("shifted", lambda rows: 100 * rows.price)],
)
def test_a_fault_in_a_fifth_of_the_rows_or_in_one_domain_is_found_and_located(fault, cells, model):
    batch = bookings(1500, 2, seed=1)
    column = model.check(batch.assign(price=batch.price.mask(batch.id % 5 == 0, cells(batch))))["columns"][0]
    assert (column["name"], column["status"], column["fault"], column["domains"]) == ("price", "broken", fault, [])
    in_one = batch.assign(price=batch.price.mask(batch.hotel == "inn", cells(batch)))
    column = model.check(in_one)["columns"][0]
    assert column["status"] == "broken" and column["domains"] == ["inn"] and "in 'inn'" in column["what"]
    assert all(column["name"] != "price" for column in model.check(in_one, exempt=["Price"])["columns"])


def test_repeated_rows_are_found_however_large_the_batch(model):
    for rows in (600, 150_000):
        half = bookings(rows, 2, seed=1)
        assert model.check(pd.concat([half, half]))["columns"][0]["fault"] == "repeated"
    assert model.check(half)["status"] == "ok"


def test_the_history_reveals_resent_batches_short_batches_and_absent_domains(model, tmp_path):
    def night(day, batch, **options):
        checked = model.check(batch, history=tmp_path, date=f"2030-01-{day:02}", **options)
        return [column["fault"] for column in checked["columns"] if column["status"] == "broken"]

    assert [night(day, bookings(500, 2, day)) for day in (1, 2, 3, 3)] == [[]] * 4
    assert night(4, bookings(500, 2, 1)) == ["stale"]
    assert night(5, bookings(60, 2, 5)) == ["short"] and night(5, bookings(60, 2, 5), exempt=["rows"]) == []
    assert night(6, bookings(500, 2, 6, hotels=("city", "inn"))) == ["absent"]
    assert night(7, bookings(500, 2, 7)[:0]) == ["empty"]
    (tmp_path / "batches" / "notes.json").write_text("[]")
    assert night(8, bookings(500, 2, 8)) == []
    assert len(list(tmp_path.glob("batches/2030-*"))) == 8


def test_a_batch_that_cannot_be_predicted_is_recorded_as_broken(run, tmp_path):
    bookings(100, 2)[["id"]].to_parquet(batch := tmp_path / "batch.parquet")
    words = ("predict", run, batch, "--out", tmp_path / "p.parquet")
    helpers.dshift(*words, status=2)
    assert "'wait'" in helpers.dshift(*words, "--history", tmp_path / "h", "--date", "2030-01-02", status=3).stderr
    record = json.loads(next(tmp_path.glob("h/batches/*")).read_text())
    assert (record["date"], record["status"], record["columns"][0]["fault"]) == ("2030-01-02", "broken", "missing")


def test_two_models_keep_their_own_records_and_scores(model, tmp_path):
    batch, accuracies = bookings(300, 2, seed=1), []
    other = dshift.select(bookings(300, 0), "label", candidates="columns:wait", out=tmp_path / "other")
    for each in (model, other):
        each.write_predictions(batch, tmp_path / "p.parquet", keep=["id"], history=tmp_path / "h")
        accuracies.append(dshift.score(tmp_path / "p.parquet", batch, key="id", history=tmp_path / "h")["accuracy"])
    assert {json.loads(file.read_text())["accuracy"] for file in tmp_path.glob("h/scores/*")} == set(accuracies)
    assert "the model changed" in (tmp_path / "h" / "report.html").read_text()


def test_bad_check_options_are_refused_with_the_fix(model, tmp_path):
    batch = bookings(50, 2)
    for options, message in [
        ({"exempt": ["prise"]}, "Did you mean 'price'"),
        ({"date": "2030-01-02"}, "Give `history` too"),
        ({"date": "tomorrow", "history": tmp_path}, "such as 2030-01-31"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.check(batch, **options)


def test_realigning_keeps_what_was_learned_from_target_labels(tmp_path):
    def flipped(rows, seed, shift=0.0):
        table = helpers.blobs(rows, seed, shift)
        return table.assign(label=table.label.replace({0: 1, 1: 0}))

    target = flipped(400, 1)
    model = dshift.select(helpers.blobs(600), "label", target=target, target_labeled=target[:60], out=tmp_path)
    for later in (flipped(400, 2), flipped(400, 3, shift=[5, -5, 0, 0])):
        assert np.mean(dshift.load(tmp_path).realign(later).predict(later) == later.label) > 0.9
    assert np.mean(model.predict(later) == later.label) < 0.9
