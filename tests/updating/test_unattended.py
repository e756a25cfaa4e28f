"""What an unattended job's updates must withstand: a source that goes, and labels that are no new class."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.pipeline.scan import source_copy
from tests.helpers import need_packages
from tests.updating.random_histories import JOB, customers, ledger_rows, run_night, select_first_model

NIGHTLY = JOB.format(input="{date}.parquet", labels="labels.csv")
SELECT = '[select]\nsource = "{}"\nlabel = "label"\nignore = ["id"]\ncandidates = "subsets:1"\nout = "run"\n'


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(NIGHTLY)


def nights(*batches, start=1):
    """Runs a night for each batch, and one more. Each night has the labels of the one before."""
    for day, rows in enumerate([*batches, customers(99 + start, 90_000 + 1000 * start)], start):
        rows.drop(columns="label").to_parquet(f"2030-01-{day:02}.parquet")
        summary = run_night(f"2030-01-{day:02}")
        rows[["id", "label"]].to_csv("labels.csv", index=False)
    return summary


def as_array(rows):
    return rows[["a", "b"]].to_numpy(), rows.label.to_numpy()


@pytest.mark.parametrize("form", ["csv", "parquet", "frame", "array", "two tables"])
def test_an_update_from_the_runs_copy_of_its_source_equals_one_from_the_original(form):
    rows, late = customers(0, count=300, cause="a"), customers(1, 1000, 500)
    rows.to_csv("source.csv", index=False)
    rows.to_parquet("source.parquet")
    source = {"frame": rows, "array": as_array(rows), "two tables": [rows[:150], rows[150:]]}.get(
        form, f"source.{form}"
    )
    options = {} if form == "array" else {"label": "label", "ignore": ["id"]}
    late = as_array(late) if form == "array" else late
    dshift.select(source, candidates="subsets:1", out="run", **options)
    expected = dshift.update(shutil.copytree("run", "twin"), late, source=source)

    Path("source.csv").unlink()
    rows[::-1].to_parquet("source.parquet")
    found = dshift.update("run", late)
    probe = late[0] if form == "array" else late
    assert "update" in found.result and found.result["rows"] == expected.result["rows"]
    np.testing.assert_array_equal(found.predict_proba(probe), expected.predict_proba(probe))
    assert not any("id" in pd.read_parquet(file) for file in Path("run").rglob("*.parquet"))


def test_of_a_large_source_the_run_keeps_a_sample_and_uses_it_only_once_the_original_is_gone(monkeypatch, caplog):
    monkeypatch.setattr(source_copy, "USUAL_BYTES", 0)
    monkeypatch.setattr(source_copy, "MIN_ROWS", 200)
    rows = customers(0, count=4000, cause="a").sort_values("label")
    rows.to_parquet("source.parquet")
    dshift.select("source.parquet", "label", candidates="subsets:1", ignore=["id"], out="run")
    (kept,) = map(pd.read_parquet, Path("run/sources").rglob("*.parquet"))
    assert len(kept) == 200 and kept.a.isin(rows.a).all() and 0.35 < np.mean(kept.label == "yes") < 0.65
    with caplog.at_level(logging.WARNING, "dshift"):
        dshift.update("run", customers(1, 5000, 400))
        assert "sample of" not in caplog.text
        Path("source.parquet").unlink()
        dshift.update("run", customers(2, 6000, 400))
        assert "sample of 200" in caplog.text


def test_a_run_with_no_copy_of_a_lost_source_learns_from_late_labels_alone():
    dshift.select(customers(0, count=300, cause="a"), "label", candidates="columns:a,b", ignore=["id"], out="run")
    shutil.rmtree("run/sources")
    nights(customers(1, 1000, 400), later := customers(2, 2000, 400))
    said = pd.read_parquet("predictions/2030-01-02.parquet")
    assert np.mean(said.prediction == later.label) > 0.85 and len(ledger_rows()) == 800


def test_a_run_keeps_only_the_sources_that_its_models_descend_from(monkeypatch):
    monkeypatch.setattr("dshift.data.store.runs.EARLIER_MODELS", 1)
    given = {"candidates": "columns:a", "k": 3, "out": "run", "overwrite": True}
    names = [dshift.select(customers(seed), "label", **given).result["fingerprint"] for seed in range(3)]
    assert {folder.name for folder in Path("run/sources").iterdir()} == set(names[1:])


def test_a_job_that_selects_goes_on_when_its_source_is_compacted_or_gone_and_stops_when_it_changes():
    need_packages("deltalake")
    from deltalake import DeltaTable, write_deltalake

    Path("job.toml").write_text(SELECT.format("lake") + NIGHTLY)
    for part in range(2):
        write_deltalake("lake", customers(part, 200 * part, 150, "a"), mode="append")
    base = nights()["fingerprint"]
    DeltaTable("lake").optimize.z_order(["b"])
    DeltaTable("lake").vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
    assert nights(customers(2, 2000, 400), start=2)["update"]["base"] == base

    write_deltalake("lake", customers(5, 5000, 1), mode="append")
    with pytest.raises(dshift.InputError, match="other inputs"):
        nights(start=4)
    assert len(ledger_rows()) == 120 + 400 + 120  # that night's labels were learned all the same
    shutil.rmtree("lake")
    assert nights(start=4)["update"]["base"] == base


def relabel(rows, how):
    draws = np.random.default_rng(0).random(len(rows))
    is_yes = rows.label == "yes"
    return {
        "all respelled": rows.label.map({"yes": "Y", "no": "N"}),
        "one respelled": rows.label.mask(is_yes, "Y"),
        "half respelled": rows.label.mask(is_yes & (draws < 0.5), "Y"),
        "most respelled": rows.label.mask(is_yes & (draws < 0.9), "Y"),
        "unlisted placeholder": rows.label.mask(draws < 0.4, "ask Sam"),
        "placeholder for large values": rows.label.mask(rows.a > 0.5, "PENDING"),
        "only placeholders": "later",
    }[how]


@pytest.mark.parametrize(
    "how",
    [
        *("all respelled", "one respelled", "half respelled", "most respelled"),
        *("unlisted placeholder", "placeholder for large values", "only placeholders"),
    ],
)
def test_a_respelling_or_a_placeholder_never_becomes_a_class_and_its_correction_is_learned(how):
    select_first_model(Path())
    rows = customers(1, 1000, 600)
    nights(rows.assign(label=relabel(rows, how)))
    model = dshift.load("run")
    assert (
        list(model.classes) == ["no", "yes"] and 0.35 < np.mean(model.predict(customers(7, count=1000)) == "yes") < 0.65
    )

    rows[["id", "label"]].to_csv("labels.csv", index=False)
    nights(customers(3, 3000), start=3)
    model = dshift.load("run")
    assert list(model.classes) == ["no", "yes"] and model.result["selected"]["columns"] == ["b"]


def test_a_jobs_own_files_of_labels_are_guarded_too_and_a_label_of_another_type_stops_nothing():
    rows = customers(0, count=300, cause="a")
    dshift.select(rows.assign(label=rows.label == "yes"), "label", candidates="subsets:1", ignore=["id"], out="run")
    late = customers(1, 1000, 600)
    late.assign(label=(late.label == "yes").astype(str).mask(late.index % 5 == 0, "later")).to_csv(
        "late.csv", index=False
    )
    Path("job.toml").write_text('[update]\nrun = "run"\nlabelled = "late.csv"\n')
    assert "takes over" in run_night("2030-01-01")["outcome_of_update"]
    assert list(dshift.load("run").classes) == [False, True] and len(ledger_rows()) == 480


def test_a_class_that_is_really_new_is_learned_once_enough_of_it_has_come():
    customers(0, count=300).to_parquet("source.parquet")
    dshift.select("source.parquet", "label", ignore=["id"], out="run")

    def with_new_class(seed, count):
        rows = customers(seed, 1000 * seed, 400)
        is_new = rows.index % (400 // count) == 0
        return rows.assign(a=rows.a.mask(is_new, rows.a / 4 + 2.5), label=rows.label.mask(is_new, "maybe"))

    assert "4 rows were not learned, since the labels 'maybe'" in nights(with_new_class(1, 4))["outcome_of_update"]
    assert list(dshift.load("run").classes) == ["no", "yes"]
    nights(with_new_class(3, 80), start=3)
    later = with_new_class(5, 80)
    assert np.mean(dshift.load("run").predict(later[later.label == "maybe"]) == "maybe") > 0.8


def test_only_the_labels_that_a_person_gives_are_confirmed_classes():
    select_first_model(Path())
    rows = customers(1, 1000, 900)
    nights(respelled := rows.assign(label=relabel(rows, "one respelled")))
    assert list(dshift.update("run", customers(2, 2000, 600)).classes) == ["no", "yes"]
    dshift.rollback("run")
    assert "Y" in dshift.update("run", respelled).classes


@pytest.mark.parametrize("how", ["its labels come later", "it takes another's place"])
def test_a_new_class_is_learned_even_if(how):
    def animals(seed, kinds):
        rows = customers(seed, 1000 * seed, 450)
        kind = np.resize(kinds, len(rows))
        centres = {"cat": (0, 0), "dog": (4, 0), "fox": (0, 4), "owl": (0, 9)}
        return rows.assign(
            **{name: rows[name] + [centres[each][i] for each in kind] for i, name in enumerate("ab")}, label=kind
        )

    dshift.select(animals(0, ["cat", "dog", "fox"]), "label", ignore=["id"], out="run")
    if how == "it takes another's place":
        nights(animals(1, ["cat", "dog", "owl"]))
    else:
        rows = animals(1, ["cat", "dog", "fox", "owl"])
        nights(rows.assign(label=rows.label.mask(rows.label == "owl")))
        later = animals(3, ["cat", "dog", "fox"])[:60]
        later.drop(columns="label").to_parquet("2030-01-03.parquet")
        Path("labels.csv").unlink()
        run_night("2030-01-03")
        pd.concat([rows, later])[["id", "label"]].to_csv("labels.csv", index=False)
        nights(start=4)
    assert "owl" in dshift.load("run").classes
