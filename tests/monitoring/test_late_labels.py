"""`score` and the history."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dshift
from tests.helpers import planted


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return dshift.select(
        planted(600).rename(columns={"label": "outcome"}), "outcome", out=tmp_path_factory.mktemp("run")
    )


def night(seed):
    return planted(400, seed).rename(columns={"label": "outcome"}).assign(id=np.arange(400))


@pytest.mark.parametrize("form", ["parquet", "csv", "zarr"])
def test_partial_repeated_and_retyped_labels_give_scikit_learns_metrics(form, model, tmp_path):
    batch, out, history = night(1), tmp_path / f"p.{form}", tmp_path / "history"
    batch.drop(columns="outcome").to_parquet(tmp_path / "batch.parquet")
    receipt = model.write_predictions(tmp_path / "batch.parquet", out, keep=["id"], probabilities=True, history=history)
    late = batch[::2][["id", "outcome"]]
    extra = pd.DataFrame({"id": [2, 1, 9999], "outcome": [late.outcome[2], None, "no"]})
    wrong_at_first = late[:1].replace({"yes": "no", "no": "yes"})
    late = pd.concat([wrong_at_first, late, extra]).assign(id=lambda rows: rows.id.map("{:05d}.0".format), other="yes")
    late.astype({"id": float} if form == "csv" else {}).to_parquet(tmp_path / "late.parquet")

    found = dshift.score(out, tmp_path / "late.parquet", key="id", history=history, out=tmp_path / "joined.parquet")
    counts = [found[key] for key in ("matched", "labels", "repeated_labels", "unmatched_labels", "blank_labels")]
    assert counts == [200, 201, 2, 1, 1] and "1 keys have labels that differ" in found["warnings"][0]
    truth, guesses, shares = batch.outcome[::2], model.predict(batch[::2]), model.predict_proba(batch[::2])
    assert found["accuracy"] == metrics.accuracy_score(truth, guesses) and found["estimated"] == receipt["target_error"]
    assert [own["recall"] for own in found["classes"]] == pytest.approx(
        metrics.recall_score(truth, guesses, average=None)
    )
    assert found["classes"][1]["auc"] == pytest.approx(metrics.roc_auc_score(truth, shares[:, 1]), abs=1e-3)
    assert found["calibration"]["confidence"] == pytest.approx(shares.max(axis=1).mean(), abs=1e-5)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "joined.parquet"), batch[::2].reset_index(drop=True), check_like=True
    )
    assert json.loads(next(history.glob("scores/*.json")).read_text())["accuracy"] == found["accuracy"]


def test_bad_joins_are_refused_with_the_fix(model, tmp_path):
    batch = night(1)
    model.write_predictions(batch, tmp_path / "p.csv", keep=["id"])
    assert (
        dshift.score(tmp_path / "p.csv", batch, key="id")["estimated"] is None
    )  # and the label is found by its values
    for labels, given, message in [
        (batch.assign(id=-1), {"key": "id"}, "No key of the labels"),
        (batch.assign(outcome=None), {"key": "id", "label": "outcome"}, "blank in every row"),
        (batch, {"key": "f0"}, r"keep=\['f0'\]"),
        (batch, {"key": "id", "history": tmp_path / "h"}, "Predict with `history`"),
        (batch, {"key": "id", "out": tmp_path / "p.csv"}, "is an input"),
    ]:
        with pytest.raises(ValueError, match=message):
            dshift.score(tmp_path / "p.csv", labels, **given)


def test_reruns_and_jobs_at_once_leave_one_record_for_each_batch(model, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: model.check(night(seed), history=tmp_path), [1, 2, 3, 4, 1, 2]))
    assert len(list(tmp_path.glob("batches/*"))) == 4 and "4 ok" in (tmp_path / "report.html").read_text()
    record = next(tmp_path.glob("batches/*"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 4}))
    with pytest.raises(ValueError, match="Upgrade dshift"):
        model.check(night(5), history=tmp_path)


def test_labels_match_in_any_unicode_form_and_a_misspelt_one_is_warned_of():
    predictions = pd.DataFrame({"id": range(3), "prediction": ["caf\u00e9"] * 3, "confidence": 0.9})
    labels = pd.DataFrame({"id": range(3), "y": ["cafe\u0301", "caf\u00e9", "caf\u00e9."]})
    found = dshift.score(predictions, labels, key="id")
    assert found["accuracy"] == 2 / 3 and "'caf\u00e9.' were never predicted" in found["warnings"][0]
