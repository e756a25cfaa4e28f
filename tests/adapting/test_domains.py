"""Domains as input, and adapting only where it validates, through the public fronts."""

import numpy as np
import pandas as pd
import pytest

import dshift
from tests import helpers
from tests.helpers import blobs, features, result_of, sites

OFFSETS = [[5, -5, 0, 0], [-5, 0, 5, 0], [0, 5, -5, 0], [3, 3, -4, 0]]


def accuracy(model, rows):
    return np.mean(model.predict(rows) == rows.label)


def test_each_domain_of_the_target_is_aligned_on_its_own(tmp_path):
    source, target = sites(300, OFFSETS), sites(300, [[-6, 6, 0, 0], [6, 0, -6, 0]], seed=9, names="XY")
    source["site_code"] = source.site.map(ord)
    model = dshift.select(source, "label", domain="site", target=target.assign(site_code=0), out=tmp_path)
    found = model.result["validation"]
    assert accuracy(model, target) > 0.98 and accuracy(model, target.drop(columns="site")) > 0.95
    assert [own["domain"] for own in found["held_out"]] == list("ABCD") and found["split"] == "domains"
    assert all(own["error_after"] < 0.03 for own in found["held_out"])
    assert max(own["error_before"] for own in found["held_out"]) > 0.2
    assert [own["shift"] for own in found["targets"] if own["adapted"]] == ["measurements"] * 2
    assert any("standing in for the domain" in own and "site_code" in own for own in model.result["warnings"])
    assert model.result["target_error"]["basis"] == "domains"
    assert "not adapted to" in model.check(target.assign(site="Z"))["notes"][1]


def test_alignment_is_declined_where_domains_differ_by_covariate_shift():
    rng = np.random.default_rng(0)
    site = rng.integers(6, size=3000)
    X = rng.normal(size=(3000, 3)) + np.array([-1.5, -1, 0, 0.5, 1, 1.5])[site, None]
    y, last = X.sum(axis=1) > 0, site == 5
    model = dshift.ShiftClassifier().fit(X[~last], y[~last], X_target=X[last], domains=site[~last])
    target = model.result_["validation"]["targets"][0]
    assert not target["adapted"] and all(line["gain"] < 0 for line in target["declined"] if "aligned" in line["step"])
    assert target["declined"] and model.result_["shift"]["kind"] == "population"
    error = model.result_["target_error"]
    assert error["low"] <= 1 - model.score(X[last], y[last]) <= error["high"] < 0.12


@pytest.mark.parametrize("with_domains", [False, True])
@pytest.mark.parametrize("classes", [[0], [1, 2]])
def test_a_target_that_lacks_some_classes_is_still_classified_accurately(classes, with_domains):
    source, target = sites(300, np.array(OFFSETS) / 5), blobs(900, seed=9).query("label in @classes")
    site = source.pop("site")
    domains = site if with_domains else None
    model = dshift.ShiftClassifier().fit(features(source), source.label, X_target=features(target), domains=domains)
    assert model.score(features(target), target.label) > 0.98


def test_each_source_or_target_file_is_a_domain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = [blobs(250, i, offset) for i, offset in enumerate([*OFFSETS[:3], [-6, 6, 0, 0], [6, 0, -6, 0]])]
    tables[0].to_csv("a.csv", index=False)
    for name, table in zip("bcxy", tables[1:], strict=True):
        table.iloc[:, ::-1].to_parquet(f"{name}.parquet")
    words = "--source a.csv --source b.parquet --source c.parquet --target x.parquet --target y.parquet"
    assert "Adapted to" in helpers.dshift("select", *words.split(), "--label", "label", "--out", "run").stdout
    assert result_of("run")["rows"] == {"source": 750, "target": 500} and result_of("run")["validation"]["domains"] == 3
    model = dshift.load("run")
    for name, table in zip("xy", tables[3:], strict=True):
        assert np.mean(model.predict(f"{name}.parquet").astype(int) == table.label) > 0.98
    with pytest.raises(ValueError, match="made from"):
        model.write_predictions("x.parquet", "b.parquet")


@pytest.mark.parametrize("as_text", [False, True])
def test_time_periods_are_validated_by_forward_chaining(as_text, tmp_path):
    """The rule flips for the last quarter, which a split that could see the future would hide."""
    source, days = blobs(1200).assign(counter=np.arange(1200) / 7), pd.date_range("2024-01-01", periods=1200)
    source.loc[900:, "label"] = (source.label + 1) % 3
    source["day"] = days.strftime("%Y-%m-%d") if as_text else days
    model = dshift.select(source, "label", time="day", out=tmp_path)
    errors = {own["domain"]: own["error_before"] for own in model.result["validation"]["held_out"]}
    assert "from 2024-01-01" not in errors and errors["from 2024-10-27"] < 0.05 and errors["from 2026-06-19"] > 0.9
    assert any("'counter'" in own for own in model.result["warnings"])
    model.predict(blobs(5))  # it reads neither the day nor the counter


@pytest.mark.parametrize(
    "domains",
    [np.arange(3000) // 2, np.where(np.arange(3000) % 3, None, "a"), np.zeros(3000), "label"],
    ids=["thousands and tiny", "mostly blank", "one", "one class each"],
)
def test_tiny_missing_single_or_one_class_domains_cost_no_accuracy(domains, tmp_path):
    source, target = blobs(3000), blobs(300, seed=1)
    source["site"] = source.label if isinstance(domains, str) else domains
    model = dshift.select(source, "label", domain="site", target=target.assign(site=np.arange(300)), out=tmp_path)
    assert accuracy(model, target) > 0.98 and model.result["target_error"]["estimate"] < 0.05


def test_target_labels_correct_concept_drift_and_add_a_new_class():
    source, target = blobs(600), blobs(600, seed=1)
    target["label"] = target.label.map({0: 1, 1: 0, 2: 7})
    given = {"X_target": features(target), "X_labeled": features(target)[:25], "y_labeled": target.label[:25]}
    model = dshift.ShiftClassifier().fit(features(source), source.label, **given)
    assert model.score(features(target), target.label) > 0.97 and model.result_["verdict"] == "decided-by-labels"


@pytest.mark.parametrize("labels", [[False, True, True], [0, 1, 2]])
def test_a_csv_file_stacked_on_parquet_has_the_same_classes(labels, tmp_path):
    first, second = (blobs(100, seed).assign(label=lambda rows: np.array(labels)[rows.label]) for seed in (0, 1))
    first.to_parquet(tmp_path / "a.parquet")
    (second if labels[0] is False else second.astype(float)).to_csv(tmp_path / "b.csv", index=False)
    paths = [tmp_path / "b.csv", tmp_path / "a.parquet"]
    model = dshift.select(paths, "label", target=paths, out=tmp_path / "run")
    assert model.classes.tolist() == sorted(set(labels)) and accuracy(model, second) > 0.97
    positions = model.ask(6, tmp_path / "ask.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "ask.csv").a, np.r_[second.a, first.a][positions])


def test_a_domains_alignment_survives_another_date_format_and_a_small_batch(tmp_path):
    days = pd.date_range("2030-01-01", periods=6)
    source, target = sites(200, OFFSETS, names=days), sites(200, [[-6, 6, 0, 0], [6, 0, -6, 0]], seed=9, names=days[4:])
    model = dshift.select(source, "label", domain="site", target=target, out=tmp_path)
    assert accuracy(model, target.assign(site=target.site.dt.strftime("%Y-%m-%d"))) > 0.98
    assert accuracy(model.realign(target[:210]), target) > 0.98
    assert model.check(target.assign(site=np.arange(400) // 15))["status"] == "drifted"


def test_domains_far_apart_are_learned_by_aligning_each():
    rng = np.random.default_rng(0)
    site, y = np.repeat(np.arange(5), 300), rng.integers(2, size=1500)
    X = (rng.normal(size=1500) + 5 * y + np.array([0, 40, -25, 90, 60])[site])[:, None]
    model = dshift.ShiftClassifier().fit(X[:1200], y[:1200], X_target=X[1200:], domains=site[:1200])
    assert model.score(X[1200:], y[1200:]) > 0.97 and model.result_["verdict"] == "decided-by-unlabeled"


def test_listed_candidates_are_validated_on_domains_and_realigned():
    source, target = sites(200, [0, 3, -3, 5]), blobs(300, seed=9, shift=9)
    model = dshift.ShiftClassifier("subsets:2", domain="site", random_state=0).fit(features(source), source.label)
    assert [line["domain"] for line in model.result_["validation"]["held_out"]] == list("ABCD")
    assert model.realign(features(target)).score(features(target), target.label) > 0.9


def test_domains_that_lack_classes_are_held_out_together():
    source = blobs(900)
    source["patient"] = source.label * 100 + np.arange(900) % 12
    model = dshift.ShiftClassifier(domain="patient", random_state=0).fit(features(source), source.label)
    assert [line["domain"] for line in model.result_["validation"]["held_out"]] == ["fold 1", "fold 2", "fold 3"]


def test_domains_with_opposite_rules_still_give_an_accurate_model():
    """Within each site the label rises with x, but the site with the greater x has fewer positives."""
    rng = np.random.default_rng(0)
    site, x = rng.integers(2, size=1600), rng.normal(size=1600)
    y = np.where(site == 1, x > 1, x < 1)
    X, U = np.column_stack([x, site + rng.normal(scale=0.1, size=1600)]), np.column_stack([x + 3, np.ones(1600)])
    model = dshift.ShiftClassifier(random_state=0).fit(X, y, domains=site)
    assert model.score(X, y) > 0.9 and model.score(U[x > -1], np.ones(np.sum(x > -1), bool)) > 0.9


def test_drift_between_source_domains_tells_conditional_shift_from_label_shift():
    """With one column and classes that overlap, an offset and a change of shares look alike."""
    rng = np.random.default_rng(0)
    site, y = np.repeat(np.arange(7), 400), rng.integers(2, size=2800)
    X = (rng.normal(size=2800) + 2 * y + np.array([-1.5, 1.5, -1, 1, -0.5, 0.5, 0.8])[site])[:, None]
    model = dshift.ShiftClassifier(random_state=0).fit(X[:2400], y[:2400], X_target=X[2400:], domains=site[:2400])
    assert model.result_["shift"]["kind"] == "measurements" and model.score(X[2400:], y[2400:]) > 0.8
