"""`check`, `--realign` and the gates that use them."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
import zarr

import dshift
from dshift.data.files.location import Location
from dshift.errors import GateError
from dshift.lifecycle.jobs import read_job, run_job
from tests import helpers
from tests.helpers import blobs, features


def bookings(rows, seed, offset=0.0):
    rng = np.random.default_rng(seed)
    wait, price = rng.gamma(4, 10, rows) + 10 * offset, rng.normal(200, 30, rows) + 15 * offset
    deposit = rng.choice(["none", "part", "full"], rows, p=[0.5, 0.3, 0.2])
    risk = (wait - 40) / 15 + (price - 200) / 30 + 2 * (deposit == "none") - 1 + rng.logistic(size=rows) / 2
    return pd.DataFrame(
        {"wait": wait, "price": price, "deposit": deposit, "noise": rng.normal(size=rows), "label": risk > 0}
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = pd.concat(bookings(800, i, offset).assign(month=i) for i, offset in enumerate([-1, 0, 1, 0.5]))
    dshift.select(source, "label", domain="month", out=(folder := tmp_path_factory.mktemp("run")))
    return folder


FAULTS = {
    "blank": ("wait", lambda rows: {"wait": np.nan}, "is blank in 100% of rows"),
    "stuck": ("deposit", lambda rows: {"deposit": "none"}, "is stuck at 'none'"),
    "rescaled": ("wait", lambda rows: {"wait": 100 * rows.wait}, "times its usual size"),
    "shifted": ("price", lambda rows: {"price": rows.price - 130}, "deviations below its usual mean"),
    "recoded": ("deposit", lambda rows: {"deposit": rows.deposit.str[0]}, "values that the source lacks"),
    "swapped": ("wait", lambda rows: {"wait": rows.price, "price": rows.wait}, "looks swapped with `price`"),
    "spread": ("price", lambda rows: {"price": 200 + (rows.price - 200) / 10}, "times its usual spread"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_and_named(fault, run):
    (name, change, words), batch = FAULTS[fault], bookings(1000, 9)
    found = dshift.load(run).check(batch.assign(**change(batch)))
    column = next(column for column in found["columns"][:2] if column["name"] == name)
    assert found["status"] == "broken" and column["fault"] == fault and words in column["what"]
    assert found["target_error"]["high"] == 1


def test_ordinary_batches_pass_and_their_error_is_estimated(run):
    model = dshift.load(run)
    for seed, (rows, offset) in enumerate([(40, 0), (300, 1), (2000, -1), (150_000, 0.5)], 20):
        batch = bookings(rows, seed, offset)
        found, error = model.check(batch), np.mean(model.predict(batch) != batch.label)
        assert found["status"] == "ok" and found["rows"] == rows
        assert found["target_error"]["low"] <= error <= found["target_error"]["high"]
    batch = bookings(4000, 0)
    assert model.check(batch[model.predict_proba(batch).max(axis=1) < 0.75])["status"] == "drifted"  # it is harder
    harmless = model.check(bookings(1000, 0).assign(noise=0.0))
    assert harmless["status"] != "broken" and "`noise` is stuck at 0" in str(harmless["notes"] + harmless["columns"])


def test_a_missing_column_is_a_broken_batch(run):
    assert dshift.load(run).check(bookings(100, 0).drop(columns="price"))["columns"][0]["what"] == "`price` is missing"


def test_a_stale_alignment_is_noticed_and_realign_fixes_it(tmp_path):
    source, moved, back = blobs(1200), blobs(1000, seed=1, shift=[6, -6, 3, 0]), blobs(1000, seed=2, shift=[0, 1, 0, 0])
    model = dshift.select(source, "label", target=moved, out=tmp_path / "run")
    stored = (file := next(tmp_path.rglob("model.npz"))).read_bytes()
    stale, found = np.mean(model.predict(back) == back.label), model.check(back)
    assert model.check(blobs(500, seed=3, shift=[6, -6, 3, 0]))["status"] == "ok" and found["status"] == "drifted"
    assert stale < 0.8 and found["target_error"]["estimate"] == pytest.approx(1 - stale, abs=0.1)

    fresh = np.mean(dshift.select(source, "label", target=back, out=tmp_path / "fresh").predict(back) == back.label)
    receipt = model.write_predictions(back, tmp_path / "p.parquet", realign=True)
    written = pd.read_parquet(tmp_path / "p.parquet").prediction
    assert np.mean(written == back.label) > fresh - 0.02 and receipt["target_error"]["estimate"] < 0.05
    model.realign(back).write_predictions(back, tmp_path / "q.parquet")
    assert (model.realign(back).predict(back) == written).all() and pd.read_parquet(
        tmp_path / "q.parquet"
    ).prediction.equals(written)
    assert file.read_bytes() == stored and np.mean(model.predict(back) == back.label) == stale

    broken = back.assign(a=100 * back.a)
    assert model.write_predictions(broken, tmp_path / "b.parquet", realign=True)["status"] == "broken"
    assert model.realign(broken).check(broken)["status"] == "broken"


def test_the_estimator_checks_and_realigns_arrays():
    source, moved = blobs(600), blobs(600, seed=1, shift=[6, -6, 3, 0])
    X, U = features(source).to_numpy(), features(moved).to_numpy()
    model = dshift.ShiftClassifier().fit(X, source.label)
    assert model.check(X)["status"] == "ok" != model.check(X[:0])["status"] and model.check(U)["status"] != "ok"
    assert model.realign(U).score(U, moved.label) > 0.97 > model.score(U, moved.label)


def test_a_broken_batch_fails_the_check_command_and_a_jobs_gates(run, tmp_path):
    bookings(500, 1).to_csv(tmp_path / "good.csv", index=False)
    bookings(500, 1).assign(wait=None).to_csv(tmp_path / "bad.csv", index=False)
    assert "`wait` is blank" in helpers.dshift("check", run, tmp_path / "bad.csv", status=3).stdout

    def job(name, gates):
        text = (
            f'[predict]\nrun="{run}"\ninput="{tmp_path}/{name}.csv"\nout="{tmp_path}/{name}.parquet"\n[gates]\n{gates}'
        )
        (tmp_path / "job.toml").write_text(text)
        return run_job(read_job(Location.of(tmp_path / "job.toml"), datetime.date.today()))

    assert job("good", 'status = ["ok"]')["status"] == "ok"
    with pytest.raises(GateError, match=r"is broken.*`wait` is blank"):
        job("bad", 'status = ["ok", "drifted"]')
    receipt, stored = json.loads((tmp_path / "_bad.parquet.json").read_text()), dshift.load(run).result["target_error"]
    assert receipt["status"] == "broken" and receipt["target_error"]["estimate"] > stored["estimate"] + 0.02
    with pytest.raises(GateError, match="the batch is broken"):
        job("bad", "")
    assert job("bad", 'status = ["broken"]')["status"] == "broken"
    with pytest.raises(GateError, match="max_error"):
        job("bad", f'status = ["broken"]\nmax_error = {stored["estimate"] + 0.01}')


@pytest.mark.parametrize("form", ["parquet", "csv", "zarr"])
def test_probabilities_and_the_unassigned_label_are_written_in_every_format(form, run, tmp_path):
    model, batch, out = dshift.load(run), bookings(50, 0), tmp_path / f"p.{form}"
    batch.loc[0, ["wait", "price"]] = 1e6
    model.write_predictions(batch, out, probabilities=True, unassigned="unsure")
    found = (
        {name: array[:] for name, array in zarr.open_group(out, mode="r").arrays()}
        if form == "zarr"
        else getattr(pd, f"read_{form}")(out)
    )
    assert set(found) == {"prediction", "confidence", "supported", "probability_False", "probability_True"}
    np.testing.assert_allclose(found["probability_True"], model.predict_proba(batch)[:, 1], atol=1e-6)
    assert list(found["prediction"]) == ["unsure", *map(str, model.predict(batch)[1:])]


def test_a_batch_that_could_be_a_subpopulation_is_drifted_and_not_broken(tmp_path):
    model, batch = dshift.select(bookings(3000, 0), "label", out=tmp_path), bookings(1000, 9)
    in_groups = batch.assign(wait=np.repeat(batch.wait[:5].to_numpy(), 200))  # as five travel agents would book
    mostly_one = batch.assign(deposit=batch.deposit.mask(batch.index % 10 > 1, "none"))
    for name, rows in (("wait", in_groups), ("deposit", mostly_one)):
        finding = model.check(rows)["columns"][0]
        assert (finding["name"], finding["status"]) == (name, "drifted")
