"""A fitted estimator saved as a run, and a `Model` in place of a run's path."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift import InputError, ShiftClassifier
from tests import helpers
from tests.helpers import ROOT, blobs, features, result_of

SOURCE = blobs(400)
BATCH = blobs(300, 2)
MOVED = blobs(400, 3, shift=9)


def relabelled(rows, seed):
    """Rows in which two classes have swapped, so that an update's challenger takes over."""
    table = blobs(rows, seed)
    return table.assign(label=table.label.replace({0: 1, 1: 0}))


def fitted(**parameters):
    return ShiftClassifier(committee=2, **parameters).fit(
        features(SOURCE), SOURCE.label, X_target=features(blobs(200, 1))
    )


def accuracy(model, rows):
    return np.mean(model.predict(features(rows)) == rows.label)


@pytest.fixture(scope="module")
def estimator():
    return fitted()


@pytest.fixture(scope="module")
def voter():
    """A k-NN vote, whose source rows lie in files beside the model."""
    return fitted(candidates="subsets:3")


@pytest.mark.parametrize("kind", ["estimator", "voter"])
def test_a_saved_estimator_is_a_run_that_every_command_takes(kind, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = pickle.loads(pickle.dumps(request.getfixturevalue(kind)))
    saved = original.save("run")
    expected = original.predict_proba(features(BATCH))
    np.testing.assert_array_equal(saved.predict_proba(BATCH), expected)
    np.testing.assert_array_equal(dshift.load("run").classes, original.classes_)
    assert saved.result["fingerprint"] in (tmp_path / "run" / "report.html").read_text()
    with pytest.warns(UserWarning, match="no random sample"):
        assert len(set(saved.ask(5))) == 5

    BATCH.to_parquet("batch.parquet")
    helpers.dshift("predict", "run", "batch.parquet", "--probabilities", "--out", "p.parquet")
    np.testing.assert_allclose(pd.read_parquet("p.parquet").filter(like="probability_"), expected, atol=1e-6)
    assert "Status: ok" in helpers.dshift("check", "run", "batch.parquet").stdout
    assert "cannot tell" in helpers.dshift("compare", "run", "run", "batch.parquet").stdout
    SOURCE.to_csv("source.csv", index=False)
    relabelled(800, 4).to_csv("late.csv", index=False)
    shutil.copytree("run", "alone")
    alone = helpers.dshift("update", "alone", "late.csv")
    assert "takes over" in alone.stdout and "late labels alone" in alone.stderr
    assert "takes over" in helpers.dshift("update", "run", "late.csv", "--source", "source.csv").stdout


def test_a_saved_estimator_is_an_mlflow_model(voter, tmp_path):
    helpers.need_packages("mlflow")
    import mlflow

    dshift.mlflow.save_model(voter.save(tmp_path / "run"), tmp_path / "packed")
    served = mlflow.pyfunc.load_model(str(tmp_path / "packed")).predict(features(BATCH))
    np.testing.assert_array_equal(served.prediction, voter.predict(features(BATCH)))


def test_an_estimator_of_arrays_takes_arrays_and_pairs(tmp_path):
    X, y = features(SOURCE).to_numpy(), np.array(["a", "b", "c"])[SOURCE.label]
    original = ShiftClassifier(committee=2).fit(X, y)
    saved = original.save(tmp_path)
    np.testing.assert_array_equal(saved.predict(X), original.predict(X))
    late = relabelled(800, 4)
    pair = features(late).to_numpy(), np.array(["a", "b", "c"])[late.label]
    assert np.mean(dshift.update(saved, pair, source=(X, y)).predict(pair[0]) == pair[1]) > 0.9


def test_late_labels_are_in_the_column_that_y_was_named_after_unless_a_feature_is(tmp_path):
    X = features(SOURCE)
    named = ShiftClassifier("subsets:4").fit(X, SOURCE.label.rename("outcome")).save(tmp_path / "named")
    assert dshift.compare(named, named, BATCH.rename(columns={"label": "outcome"}))["rows"] == len(BATCH)
    clashing = ShiftClassifier("subsets:4").fit(X, SOURCE.label.rename("a")).save(tmp_path / "clashing")
    assert dshift.compare(clashing, clashing, (features(BATCH), BATCH.label))["run"] > 0.95


def test_an_update_asks_for_the_values_that_fit_was_given_beside_the_rows(tmp_path):
    weights = 1.0 + np.arange(len(SOURCE)) % 2
    saved = ShiftClassifier(committee=2).fit(features(SOURCE), SOURCE.label, sample_weight=weights).save(tmp_path)
    with pytest.raises(InputError, match=r"fitted with `sample_weight`.*'\(sample_weight\)'"):
        dshift.update(saved, relabelled(800, 4), source=SOURCE)
    updated = dshift.update(saved, relabelled(800, 4), source=SOURCE.assign(**{"(sample_weight)": weights}))
    assert accuracy(updated, relabelled(200, 5)) > 0.9


def test_labels_of_mixed_types_are_saved_as_text_with_a_warning(tmp_path):
    y = np.array([1, "b", "c"], object)[SOURCE.label]
    with pytest.warns(UserWarning, match="all as text"):
        saved = ShiftClassifier("subsets:4").fit(features(SOURCE), y).save(tmp_path)
    assert saved.classes.tolist() == ["1", "b", "c"]


def test_a_realigned_estimator_is_saved_as_it_is_and_not_as_its_original(estimator, tmp_path):
    realigned = estimator.realign(features(MOVED))
    expected = realigned.predict_proba(features(MOVED))
    assert not np.array_equal(expected, estimator.predict_proba(features(MOVED)))
    estimator.save(tmp_path)
    with pytest.raises(InputError, match="`overwrite=True`"):
        realigned.save(tmp_path)
    saved = realigned.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(saved.predict_proba(MOVED), expected)
    assert "realigned" in saved.result["warnings"][-1]
    restored = dshift.rollback(saved)
    np.testing.assert_array_equal(restored.predict_proba(MOVED), estimator.predict_proba(features(MOVED)))


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
@pytest.mark.parametrize("file", ["pickles/0.1", "0.3/pickles/given", "0.4/pickles/default", "0.5/dates/dates"])
def test_an_earlier_releases_pickle_can_be_saved(file, tmp_path):
    old, rows, expected = pickle.loads((ROOT / "tests" / "stored" / f"{file}.pickle").read_bytes())
    saved = old.save(tmp_path)
    np.testing.assert_allclose(saved.predict_proba(pd.DataFrame(rows)), expected, atol=1e-5)
    assert old.save(tmp_path).result == saved.result
    with pytest.raises(dshift.DshiftError, match=r"select again"):
        saved.ask(1)


def test_saving_replaces_nothing_that_select_would_not(estimator, voter, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "report.html").write_text("mine")
    with pytest.raises(InputError, match="Give `folder` a folder"):
        estimator.save(tmp_path / "file", overwrite=True)
    with pytest.raises(InputError, match="dshift did not write it"):
        estimator.save(tmp_path / "site", overwrite=True)
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["report.html"]

    first = estimator.save(tmp_path / "run")
    assert estimator.save(tmp_path / "run").result == first.result
    with pytest.raises(InputError, match="Choose another `folder`, or replace it with `overwrite=True`"):
        voter.save(tmp_path / "run")
    assert voter.save(tmp_path / "run", overwrite=True).result["earlier"] == [first.result["fingerprint"]]


def test_saving_neither_undoes_an_update_nor_passes_for_done_after_one(estimator, tmp_path):
    dshift.update(estimator.save(tmp_path), relabelled(800, 4), source=SOURCE)
    with pytest.raises(InputError, match="has been updated since"):
        estimator.save(tmp_path)
    assert accuracy(estimator.save(tmp_path, overwrite=True), BATCH) > 0.95


def test_another_model_of_the_same_fingerprint_is_not_taken_for_this_one(estimator, tmp_path):
    estimator.save(tmp_path)
    twin = estimator.realign(features(MOVED))
    twin._model._realigned = False  # as if another release had fitted it to the same rows
    with pytest.raises(InputError, match="`overwrite=True`"):
        twin.save(tmp_path)
    saved = twin.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(saved.predict_proba(MOVED), twin.predict_proba(features(MOVED)))


def test_a_save_that_fails_leaves_the_earlier_model_in_force(estimator, voter, tmp_path, monkeypatch):
    before = estimator.save(tmp_path).result
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(np, "savez", lambda *_, **__: 1 / 0)
        voter.save(tmp_path, overwrite=True)
    assert result_of(tmp_path) == before
    assert voter.save(tmp_path, overwrite=True).result["fingerprint"] != before["fingerprint"]


def test_a_model_that_is_no_longer_in_force_is_compared_as_itself_and_not_updated(estimator, tmp_path):
    old = estimator.save(tmp_path)
    new = dshift.update(old, relabelled(800, 4), source=SOURCE)
    rows = relabelled(300, 5)
    compared = dshift.compare(old, new, rows)
    assert (compared["run"], compared["other"]) == pytest.approx((accuracy(old, rows), accuracy(new, rows)))
    assert compared["better"] == "other" and accuracy(dshift.load(old), rows) == accuracy(old, rows)
    for change in (lambda: dshift.update(old, rows, source=SOURCE), lambda: dshift.rollback(old)):
        with pytest.raises(InputError, match="no longer in force"):
            change()
    assert dshift.rollback(new).result["fingerprint"] == old.result["fingerprint"]


def test_a_realigned_model_is_compared_and_reweighted_as_itself_and_not_updated(estimator, tmp_path):
    model = estimator.save(tmp_path / "run")
    realigned = model.realign(MOVED)
    compared = dshift.compare(realigned, model, MOVED)
    assert (compared["run"], compared["other"]) == pytest.approx((accuracy(realigned, MOVED), accuracy(model, MOVED)))
    np.testing.assert_array_equal(dshift.load(realigned).predict_proba(MOVED), realigned.predict_proba(MOVED))

    def fingerprint(run, out):
        return dshift.reweight(SOURCE, features(BATCH), "label", run=run, out=tmp_path / out)["fingerprint"]

    assert fingerprint(model, "a") == fingerprint(tmp_path / "run", "b") != fingerprint(model.realign(BATCH), "c")
    with pytest.raises(InputError, match="A realigned copy is in no run"):
        dshift.update(realigned, BATCH, source=SOURCE)


def test_an_unpickled_model_stands_for_its_run_while_that_is_there(estimator, voter, tmp_path):
    model = pickle.loads(pickle.dumps(estimator.save(tmp_path / "run")))
    assert dshift.update(model, BATCH[:20], source=SOURCE).result == model.result
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="no longer in"):
        dshift.rollback(model)
    voter.save(tmp_path / "run")
    assert dshift.compare(model, tmp_path / "run", MOVED)["run"] == pytest.approx(accuracy(model, MOVED))


def test_an_estimator_in_place_of_a_run_is_told_to_be_saved(estimator):
    with pytest.raises(InputError, match="Save the estimator"):
        dshift.compare(estimator, estimator, BATCH)
