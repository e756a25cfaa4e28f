"""The results' declared fields are true of what dshift returns, and of what each release stored."""

import json
import types
import typing

import pytest

import dshift
from dshift.results.base import Record
from tests.helpers import ROOT, blobs, features, tissue

STORED = ROOT / "tests" / "stored"


def mismatches(value, declared, path="result"):
    """Return each place where a value is not of its declared type, has an undeclared key, or lacks a required one."""
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin in (typing.Union, types.UnionType):
        return min(
            (mismatches(value, option, path) for option in arguments if (value is None) == (option is type(None))),
            key=len,
            default=[f"{path} is None"],
        )
    if origin is list and isinstance(value, list | tuple):
        return [found for item in value for found in mismatches(item, arguments[0], f"{path}[]")]
    if origin is dict and isinstance(value, dict):
        return [found for key, item in value.items() for found in mismatches(item, arguments[1], f"{path}[{key}]")]
    if not isinstance(value, origin or (int | float if declared is float else declared)):
        return [f"{path} is {type(value).__name__}, and not {declared}"]
    if not isinstance(value, Record):
        return []
    fields = typing.get_type_hints(type(value))
    keys = {name.removesuffix("_") for name in fields}
    found = [f"{path}.{key} is not declared" for key in value.keys() - keys]
    for name, hint in fields.items():
        found += (
            mismatches(getattr(value, name), hint, f"{path}.{name}")
            if hasattr(value, name)
            else [f"{path} lacks {name}"]
        )
    return found


def assert_as_declared(result):
    assert sorted(set(mismatches(result, type(result)))) == []
    assert len(repr(result)) < 1500 and result._repr_html_().startswith("<div>")


def test_the_check_finds_a_wrong_type_an_undeclared_key_and_a_missing_one():
    class Interval(Record):
        low: float
        high: float

    assert len(mismatches(Interval.from_dict({"low": "0", "width": 1}), Interval)) == 3


@pytest.mark.parametrize("file", sorted(STORED.glob("**/result.json")), ids=lambda path: str(path.relative_to(STORED)))
def test_each_releases_results_have_the_declared_fields(file):
    content = json.loads(file.read_text())
    types = {"select": dshift.SelectResult, "reweight": dshift.ReweightResult, "backtest": dshift.BacktestResult}
    result = types[content["kind"]].from_dict(content)
    assert result == content
    assert_as_declared(result)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": features(blobs(200, 1)), "reweight": True},
        {"target": features(blobs(200, 1)), "target_labeled": blobs(40, 2), "domain": "site"},
        {"target": features(blobs(200, 1)), "rule": "contraction", "candidates": "subsets:1"},
    ],
    ids=["no target", "reweighted", "domains and labels", "named rule"],
)
def test_a_select_has_the_declared_fields(options, tmp_path):
    source = blobs(300).assign(site=list("pqr") * 100) if "domain" in options else blobs(300)
    assert_as_declared(dshift.select(source, "label", out=tmp_path, **options).result)


def test_a_select_of_cells_has_the_declared_fields(tmp_path):
    result = dshift.select(tissue(200, 0, batches="a"), "cell_type", committee=1, out=tmp_path).result
    assert result.genes.tables["source"].values_ == "counts"
    assert_as_declared(result)


def test_the_other_results_have_the_declared_fields(tmp_path):
    model = dshift.select(blobs(300), "label", committee=1, out=tmp_path / "run")
    batch = blobs(300, 2).assign(id=range(300))
    predictions = tmp_path / "predictions.parquet"
    assert_as_declared(model.check(batch))
    assert_as_declared(model.check(batch.assign(a=7.0, b=None)))
    assert_as_declared(model.write_predictions(batch, predictions, keep="id", accept=0.9, review=20))
    assert_as_declared(dshift.score(predictions, batch, key="id"))
    assert_as_declared(dshift.compare(model, model, batch))
    assert_as_declared(dshift.reweight(blobs(200), features(blobs(200, 1)), "label", out=tmp_path / "weights"))
