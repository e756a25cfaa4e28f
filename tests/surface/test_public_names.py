"""What `dshift` exports, the types of its results, and the words of its Python errors."""

import inspect
import json
import pickle
import pickletools
import re
import subprocess
import sys
import typing
import warnings

import pytest
from sklearn.linear_model import LogisticRegression

import dshift
from dshift import advice
from tests import helpers
from tests.helpers import ROOT, blobs, features


def public_functions():
    """Each exported function, and each public method that dshift itself defines."""
    found = [getattr(dshift, name) for name in dshift.__all__]
    found += [getattr(dshift.bounds, name) for name in dshift.bounds.__all__]
    for exported in [each for each in found if inspect.isclass(each)]:
        for owner in exported.__mro__:
            if owner.__module__.startswith("dshift"):
                members = (member for name, member in vars(owner).items() if not name.startswith("_"))
                found += [getattr(member, "fn", getattr(member, "__func__", member)) for member in members]
    return [each for each in found if inspect.isfunction(each)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("surface") / "run"
    return dshift.select(blobs(300), "label", target=features(blobs(200, 1)), committee=2, out=out)


@pytest.fixture(scope="module")
def estimators():
    source, target = blobs(200), features(blobs(200, 1))
    unfitted = dshift.ShiftClassifier("subsets:4"), dshift.ReweightedClassifier(LogisticRegression())
    return [estimator.fit(features(source), source.label, X_target=target) for estimator in unfitted]


def test_no_public_signature_returns_an_untyped_dict():
    functions = public_functions()
    assert {"select", "check", "save", "decision_function", "to_dict"} < {each.__name__ for each in functions}
    for function in functions:
        returned = str(function.__annotations__["return"])
        assert not re.search(r"(?i)dict\[str, (typing\.)?Any\]|^(typing\.)?Any$|^<class 'dict'>$", returned), function


def test_every_exported_name_is_there_and_errors_are_the_builtin_kinds():
    assert all(getattr(dshift, name) for name in dshift.__all__)
    assert issubclass(dshift.InputError, ValueError) and issubclass(dshift.StorageError, OSError)
    assert typing.get_type_hints(dshift.Model)["result"] is dshift.SelectResult


def test_the_package_its_errors_its_results_and_the_help_import_no_numpy():
    script = "import sys, dshift, dshift.cli.app; dshift.InputError, dshift.CheckResult; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_each_result_has_its_type_and_is_still_its_json(model, estimators, tmp_path):
    batch = blobs(100, 2).assign(id=range(100))
    predictions = tmp_path / "predictions.parquet"
    results = [
        (dshift.SelectResult, model.result),
        (dshift.SelectResult, estimators[0].result_),
        (dshift.CheckResult, model.check(batch)),
        (dshift.CheckResult, estimators[0].check(features(batch))),
        (dshift.PredictResult, model.write_predictions(batch, predictions, keep="id")),
        (dshift.ScoreResult, dshift.score(predictions, batch, key="id")),
        (dshift.CompareResult, dshift.compare(model, model, batch)),
        (dshift.ReweightResult, dshift.reweight(blobs(200), features(blobs(200, 1)), "label", out=tmp_path / "w")),
        (dshift.ReweightResult, estimators[1].result_),
    ]
    for result_type, result in results:
        assert type(result) is result_type and isinstance(result, dict)
        assert list(json.loads(json.dumps(result, allow_nan=False))) == list(result)


def test_a_pickle_names_no_class_of_dshift_but_its_own_three(model, estimators):
    for original in (model, *estimators):
        pickled = pickle.dumps(original, protocol=2)  # which spells each class in one instruction
        named = {name for opcode, name, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}
        assert {name for name in named if name.startswith("dshift")} <= {
            "dshift.model Model",
            "dshift.estimator ShiftClassifier",
            "dshift.reweighted ReweightedClassifier",
        }
        attribute = "result" if original is model else "result_"
        before, after = getattr(original, attribute), getattr(pickle.loads(pickled), attribute)
        assert type(after) is type(before) is not dict and after == before


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
@pytest.mark.parametrize(
    ("file", "result_type"),
    [
        ("pickles/0.1", "SelectResult"),
        ("0.4/pickles/default", "SelectResult"),
        ("0.5/pickles/reweighted", "ReweightResult"),
    ],
)
def test_an_earlier_releases_pickle_gives_a_typed_result(file, result_type):
    estimator = pickle.loads((ROOT / "tests" / "stored" / f"{file}.pickle").read_bytes())[0]
    assert type(estimator.result_) is getattr(dshift, result_type)


def test_a_model_shows_itself_briefly_and_as_its_result_in_a_notebook(model, monkeypatch):
    monkeypatch.setattr(dshift.SelectResult, "_repr_html_", lambda _: "<table>result</table>")
    assert len(repr(model)) < 120 and model.result["verdict"] in repr(model)
    assert "<table>result</table>" in model._repr_html_() and "&lt;dshift model" in model._repr_html_()
    assert "realigned" in repr(model.realign(blobs(100, 2)))


def test_python_errors_speak_of_keywords(model, estimators, tmp_path):
    rows = blobs(60)
    out = tmp_path / "out"
    for call, message in [
        (lambda: dshift.select(rows, "label", k=0, out=out), "`k` must be a whole number"),
        (lambda: dshift.select(rows, "label", rule="target-risk", out=out), "`rule='target-risk'` needs"),
        (lambda: dshift.select(rows, "label", rule="target-risk", out=out), "Give `target_labeled`."),
        (lambda: dshift.select(rows, "label", ignore="a,b", out=out), "pass a list"),
        (lambda: dshift.select(rows, "label", out=model._run.location.url), "replace it with `overwrite=True`"),
        (lambda: dshift.select(rows, "label", csv={"date_order": "x"}, out=out), "`csv={'date_order': …}` must be"),
        (lambda: dshift.load(tmp_path), "`run` is the folder"),
        (lambda: dshift.Model(tmp_path), "`run` is the folder"),
        (lambda: dshift.reweight(rows, rows, "label", workers=0, out=out), "`workers` must be"),
        (lambda: model.neighbors(rows, k=0), "`k` must be"),
        (lambda: model.ask(0), "`rows` must be"),
        (lambda: model.predict_frame(rows, per_class=True), "`per_class` says how the promise of `accept`"),
        (lambda: estimators[0].predict_frame(features(rows), per_class=True), "Give `accept` too"),
        (lambda: dshift.ShiftClassifier(random_state=-1).fit(features(rows), rows.label), "`random_state` must be"),
    ]:
        with pytest.raises(dshift.InputError) as raised:
            call()
        assert message in str(raised.value) and "--" not in str(raised.value)


@pytest.mark.parametrize("name", ["--k", "a --k b", "it's (--out)", "`dshift update`"])
def test_a_users_own_text_stays_as_it_was_typed(name, tmp_path):
    rows = blobs(60)
    for call in (
        lambda: dshift.select(rows, "label", ignore=[name], out=tmp_path),
        lambda: dshift.ShiftClassifier(ignore=[name]).fit(features(rows), rows.label),
    ):
        with pytest.raises(dshift.InputError, match=re.escape(f"no column {name!r} (given to `ignore`)")):
            call()


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("Give so many to `dshift update`.", "Give so many to `dshift.update`."),
        ("Label the queue of `predict --review`.", "Label the queue of `write_predictions(review=…)`."),
        ("If it is data, pass --no-header.", "If it is data, pass `csv={'header': False}`."),
        ("Pass --separator ' '.", "Pass `csv={'separator': ' '}`."),
        ("The labels' column, the run's --group: it's so.", "The labels' column, the run's `group`: it's so."),
        ("/data/a --k/b --out.csv does not exist.", "/data/a --k/b --out.csv does not exist."),
    ],
)
def test_rewording_for_python(message, in_python):
    assert advice.for_python(message) == in_python


def test_a_warning_speaks_of_keywords_and_points_at_the_users_line(model, tmp_path):
    (tmp_path / "rows.csv").write_text(features(blobs(50)).to_csv(index=False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.ask(3)
        model.predict(tmp_path / "rows.csv")
        with advice.rewording(advice.for_python):
            advice.warn("Pass --realign.")
    assert str(caught[-1].message) == "Pass `realign`."
    assert {warning.filename for warning in caught} == {__file__}


def test_a_mistyped_keyword_names_the_function_and_the_right_keyword(model, estimators):
    rows = features(blobs(20))
    for call, function, right in [
        (lambda: dshift.select(rows, "label", out="unused", encoder="x"), "select", "encoders"),
        (lambda: dshift.score(rows, rows, kee="id"), "score", "key"),
        (lambda: model.predict_frame(rows, probability=True), "Model.predict_frame", "probabilities"),
        (lambda: model.write_predictions(rows, "unused.csv", kep="a"), "Model.write_predictions", "keep"),
        (lambda: estimators[0].predict_frame(rows, acept=0.9), "ShiftClassifier.predict_frame", "accept"),
        (lambda: estimators[0].fit(rows, rows.a, x_target=rows), "ShiftClassifier.fit", "X_target"),
        (lambda: dshift.ShiftClassifier(commitee=2), "ShiftClassifier", "committee"),
    ]:
        with pytest.raises(TypeError, match=rf"^{function}\(\) got an unexpected .* Did you mean '{right}'\?$"):
            call()


def test_the_command_keeps_its_flags(model, tmp_path):
    blobs(20).to_csv(tmp_path / "rows.csv")
    words = "predict", model._run.location, "rows.csv", "--out", "p.csv", "--per-class"
    assert "Give --accept too" in helpers.dshift(*words, status=2, cwd=tmp_path).stderr
