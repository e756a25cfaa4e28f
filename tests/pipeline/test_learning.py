"""The default search: what it learns from, and that nothing but the data and the seed decides its result."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from sklearn.metrics import roc_auc_score

import dshift
from dshift.candidates import heads
from dshift.learners import boosting
from dshift.lifecycle.jobs.file import Select
from dshift.options import FLAGS, OPTIONS
from dshift.pipeline.selection import budget
from dshift.report import words
from tests import helpers
from tests.helpers import blobs, decisions, features, paused_in, planted, result_of, sites


def fitted(source, **settings):
    return dshift.ShiftClassifier(**settings).fit(features(source), source.label)


def test_each_option_is_in_every_interface_with_the_same_default():
    shown, function = helpers.dshift("select", "--help").stdout, inspect.signature(dshift.select).parameters
    estimator = dshift.ShiftClassifier().get_params()
    estimator |= {"seed": estimator.pop("random_state"), "weight": None}  # weights go to `fit`
    for name, option in OPTIONS.items():
        assert f"--{FLAGS[name]}" in shown
        assert function[name].default == estimator[name] == Select.model_fields[name].default == option.default


def test_a_rare_class_is_found_beyond_the_budgets_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 4))
    y = (X[:, 0] > 0).astype(int)
    y[:25], X[:25, 3] = 2, X[:25, 3] + 9
    model = dshift.ShiftClassifier(budget=0.005).fit(X, y)
    assert model.result_["budget"]["rows"] < 10_000
    assert np.mean(model.predict(rng.normal(size=(100, 4)) + np.array([0, 0, 0, 9])) == 2) > 0.8
    assert np.mean(model.predict(rng.normal(size=(2000, 4))) == 2) < 0.002


@pytest.mark.extended
def test_a_larger_budget_buys_more_rows_and_a_better_model():
    def rugged(rows, seed):
        X = np.random.default_rng(seed).uniform(-1, 1, (rows, 4))
        return pd.DataFrame(X).assign(label=np.sin(6 * X[:, :2]).prod(axis=1) + X[:, 2] * X[:, 3] > 0)

    source, new = rugged(30_000, 0), rugged(5000, 1)
    small, large = (fitted(source, budget=minutes) for minutes in (0.001, None))
    assert small.result_["budget"]["rows"] < large.result_["budget"]["rows"] == 30_000
    assert ["A larger `budget`" in str(each.result_["warnings"]) for each in (small, large)] == [True, False]
    assert small.score(features(new), new.label) + 0.03 < large.score(features(new), new.label)


def test_declared_text_is_a_category_of_hundreds_of_values():
    rng = np.random.default_rng(0)
    town = rng.integers(300, size=5000)
    table = pd.DataFrame(
        {"town": town.astype(str), "a": rng.normal(size=5000), "label": rng.integers(2, size=300)[town]}
    )
    assert fitted(table[:4000]).score(features(table)[4000:], table.label[4000:]) > 0.97


@pytest.mark.parametrize("candidates", ["auto", "subsets:3"])
@pytest.mark.parametrize("rows", [100, 3000])
def test_duplicate_rows_do_not_make_the_error_estimate_optimistic(candidates, rows):
    rng = np.random.default_rng(0)
    once = pd.DataFrame(rng.normal(size=(rows, 4))).assign(label=rng.integers(2, size=rows))
    result = fitted(pd.concat([once] * 8), candidates=candidates, exhaustive=True).result_
    assert result["target_error"]["estimate"] > 0.35


def test_probabilities_are_calibrated_and_rank_as_well_as_the_truth():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24_000, 3))
    chance = 1 / (1 + np.exp(2 - X[:, 0] - X[:, 1]))
    y = rng.random(24_000) < chance
    found = dshift.ShiftClassifier().fit(X[:12_000], y[:12_000]).predict_proba(X[12_000:])[:, 1]
    assert np.abs(found - chance[12_000:]).mean() < 0.02
    assert roc_auc_score(y[12_000:], found) > roc_auc_score(y[12_000:], chance[12_000:]) - 0.005


@pytest.mark.parametrize("candidates", ["auto", "columns:x"])
def test_weights_reach_fitting_voting_and_scoring(candidates, tmp_path):
    """Three rows in four say the opposite of the fourth, which outweighs them."""
    rng = np.random.default_rng(0)
    x, heavy = rng.normal(size=2000), np.arange(2000) % 4 == 0
    source = pd.DataFrame({"x": x, "label": (x > 0) == heavy, "w": np.where(heavy, 30.0, 1.0)})
    model = dshift.select(source, "label", weight="w", candidates=candidates, k=31, out=tmp_path)
    new = pd.DataFrame({"x": [-1.0, 1.0]})
    assert model.predict(new).tolist() == [False, True] and model.result["quality"]["accuracy"] == pytest.approx(
        0.9, abs=0.04
    )
    estimator = dshift.ShiftClassifier(candidates, k=31).fit(source[["x"]], source.label, sample_weight=source.w)
    np.testing.assert_array_equal(estimator.predict_proba(new), model.predict_proba(new))


def test_a_model_that_never_predicts_the_rare_class_reports_its_auc():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    result = dshift.ShiftClassifier().fit(X, np.where(rng.random(6000) < 0.1 * (X[:, 0] > 0), "rare", "usual")).result_
    assert "ranked with an AUC" in result["verdict_reason"]
    assert "--decide f1:rare" in words.headline(result | {"verdict": "decided-by-source"})
    assert result["quality"]["auc"] > 0.7 and result["classes"][0]["source_recall"] == 0


@pytest.mark.parametrize("beside", [[], ["auto"]])
def test_the_users_classifier_is_a_map_and_is_not_pickled(beside, tmp_path, monkeypatch):
    source, new = planted(1500).drop(columns="f2"), planted(500, seed=1)
    model = dshift.select(source, "label", candidates=[*beside, "python:tests.maps.user_maps:FOREST"], out=tmp_path)
    forest = next(own for own in model.result["candidates"] if own["name"].endswith("FOREST"))
    assert 0.04 < forest["source_error"] < 0.15  # out of fold: on its own rows a forest makes no mistake
    expected = model.predict(new)
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    assert (dshift.load(tmp_path).predict(new) == expected).all() and np.mean(expected == new.label) > 0.88


@pytest.mark.extended
def test_parts_workers_and_chunks_do_not_change_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_PART_ROWS", 3000)
    source, target = sites(2000, [0, 1, -1, 2]), blobs(500, seed=7, shift=1.5)
    source.to_parquet(tmp_path / "s.parquet", row_group_size=701)
    given = {"target": target, "domain": "site"}
    spread = dshift.select(tmp_path / "s.parquet", "label", workers=2, out=tmp_path / "spread", **given)
    here = dshift.select(source, "label", out=tmp_path / "here", **given)
    assert here.result["budget"]["parts"] == 3 and decisions(here.result) == decisions(spread.result)
    assert {"trees (standard)", "net (compressed)"} <= {member["name"] for member in here.result["committee"]}
    np.testing.assert_array_equal(here.predict_proba(target), spread.predict_proba(target))


def test_a_large_source_is_boosted_in_separate_runs_whose_trees_are_all_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_PART_ROWS", 2000)
    monkeypatch.setattr(heads.TreesHead, "count_subensembles", lambda *_: 3)  # as on a far larger table
    fits, fit = [], boosting.fit_trees
    monkeypatch.setattr(boosting, "fit_trees", lambda *given: fits.append((given[-1], fit(*given))) or fits[-1][1])
    model, new = dshift.select(planted(4000), "label", out=tmp_path), planted(1000)
    strands = [trees for count, trees in fits if count == 3]
    [trees] = (member.head for member in model._saved.classifier.ensemble.maps if member.name.startswith("trees"))
    assert len({each.columns.tobytes() for each in strands}) == 3
    assert len(trees.leaves) == sum(len(each.leaves) for each in strands)
    assert np.mean(model.predict(new) == new.label) > 0.88


@pytest.mark.extended
def test_the_default_search_resumes_after_kills_of_its_driver_and_of_a_worker(tmp_path):
    planted(3000).to_parquet(tmp_path / "s.parquet")
    planted(600, shifted=True).to_parquet(tmp_path / "t.parquet")
    job, run = tmp_path / "job.toml", tmp_path / "run"
    job.write_text(
        f'[select]\nsource="{tmp_path}/s.parquet"\ntarget="{tmp_path}/t.parquet"\nlabel="label"\nout="{run}"'
    )
    for stage in ("Fitting", "Embedding", "Trying"):
        process = paused_in(job, stage)
        process.kill()
        process.wait()
        if stage == "Embedding":
            maps = {path: path.stat().st_mtime_ns for path in run.glob("work/*/maps/*.out")}
    assert maps and maps == {path: path.stat().st_mtime_ns for path in maps}  # each was fitted once
    assert len(maps := list(run.glob("work/*/maps/*.out"))) >= 20
    assert len(list(run.glob("work/*/scores/*.out"))) == 3 * len(maps) // 4
    assert len(list(run.glob("work/*/embeddings/*.zarr"))) == len(maps) // 4
    process = paused_in(job, "Trying", "--workers", 1)
    next(child for child in process.children() if "spawn_main" in " ".join(child.cmdline())).kill()
    process.resume()
    log = process.communicate()[1]
    assert process.returncode == 0, log
    fresh = dshift.select(tmp_path / "s.parquet", "label", target=tmp_path / "t.parquet", out=tmp_path / "fresh")
    assert decisions(result_of(run)) == decisions(fresh.result)
    assert sorted(path.name for path in run.rglob("*") if path.is_file()) == [
        "content.json",
        "held-out.npz",
        "model.npz",
        "pool.npz",
        "report.html",
        "result.json",
        "source.json",
        "source.parquet",
    ]


@pytest.mark.parametrize("engine", ["faiss", pytest.param("pynndescent", marks=pytest.mark.extended)])
def test_each_candidates_index_is_built_on_a_worker_from_its_zarr_embedding(engine, tmp_path, monkeypatch):
    from distributed import get_worker

    from dshift.data.files import embeddings
    from dshift.pipeline.selection import points

    read, built, real_read, real_prepare = set(), [], embeddings.read, points.build_and_audit

    def reading(location, *rows):
        if location.parent.name.endswith("-chunks"):  # of the whole source, and named first for its candidate
            read.add((get_worker().name is not None, location.parent.name.partition("-")[0]))
        return real_read(location, *rows)

    def preparing(name, *rest):
        built.append((name, get_worker().name))
        return real_prepare(name, *rest)

    monkeypatch.setattr(embeddings, "read", reading)
    monkeypatch.setattr(points, "build_and_audit", preparing)
    monkeypatch.setattr(budget, "MAX_PART_ROWS", 2000)  # so that the source is larger than its sample
    table = planted(3000)
    source = table[["label"]].assign(
        good=list(table[["f0", "f1"]].to_numpy()), bad=list(table[["f3", "f4"]].to_numpy())
    )
    given = {"candidates": ["embedding:good", "embedding:bad"], "exhaustive": True}
    # The workers are real, but share this process, so that the two spies see them.
    options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        found = dshift.select(
            source, "label", engine=engine, scheduler=cluster.scheduler_address, out=tmp_path / "a", **given
        )
    assert {(True, "0"), (True, "1")} <= read and {name for name, _ in built} == {engine}
    monkeypatch.undo()
    exact = dshift.select(source, "label", engine="exact", out=tmp_path / "b", **given)
    assert found.result["selected"]["name"] == exact.result["selected"]["name"] == "embedding:good"


def test_the_engine_governs_the_default_search_too():
    result = fitted(blobs(1500), engine="faiss").result_
    assert result["committee"][0]["audit"]["tried"] == "faiss" and result["quality"]["accuracy"] > 0.99
