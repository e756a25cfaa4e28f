"""Write a sample of all that this release stores into a new folder, with the answers that it gives.

Run it from the repository's root, with `python -m`, the folder, and any of its parts to write alone.
Samples that are committed are never rewritten.
"""

import datetime
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import dshift
from dshift.data.files.location import Location
from dshift.lifecycle.jobs import read_job, run_job
from dshift.modalities.encoders.cache import LOOSE_SHARDS, Cache
from tests.helpers import tissue

JOB = """[select]
source = "source.csv"
target = "target.csv"
label = "label"
committee = 1
out = "run"

[predict]
input = "target.csv"
keep = ["id"]
history = "history"
out = "predictions.csv"
"""
NIGHTLY = """[predict]
run = "run"
input = "batch-{date}.csv"
keep = ["id"]
history = "history"
out = "predictions-{date}.csv"

[score]
labels = "labels-{date}.csv"
key = "id"

[update]
"""
NOTED = ["colour", "label"]


def table(rows, seed, shift):
    rng = np.random.default_rng(seed)
    label, site = rng.integers(3, size=rows), rng.integers(2, size=rows)
    X = (rng.normal(size=(rows, 3)) + 2.5 * np.eye(3)[label] + shift + site[:, None]).round(2)
    frame = pd.DataFrame(X, columns=list("abc")).assign(site=np.array(["north", "south"])[site])
    return frame.assign(colour=rng.choice(["red", "green"], rows), label=np.array(["x", "y", "z"])[label])


def save_answers(model, rows, name):
    model.predict_frame(rows, probabilities=True).to_csv(f"{name}.csv", index=False)
    np.save(f"{name}.npy", model.transform(rows))
    Path(name, "report.html").unlink()


def write_runs(source, target):
    dshift.ingest(target, "target.zarr", label="label")
    flipped = target[:20].assign(label=target.label.map({"x": "y", "y": "x", "z": "z"}))
    runs = {
        "domains-labels": {"domain": "site", "target_labeled": target[:30], "committee": 2},
        "one-domain": {"committee": 2, "target": target.assign(a=target.a + 6)},
        "given-labels": {"candidates": "subsets:2", "target_labeled": flipped, "committee": 3, "reweight": True},
        "given-faiss": {"candidates": "subsets:5", "engine": "faiss", "k": 1, "target": source},
        "named-rule": {"rule": "contraction"},
    }
    for name, settings in runs.items():
        save_answers(dshift.select(source, "label", out=name, **{"target": target} | settings), target, name)


def write_texts_and_updates(source, target):
    def with_notes(rows):
        notes = [f"the {colour} parcel {i} went to {label * 3}" for i, (colour, label) in enumerate(rows[NOTED].values)]
        return rows.assign(note=notes, sent=pd.date_range("2030-01-01", periods=len(rows), freq="7h"))

    dshift.ingest(target := with_notes(target), "target.zarr", label="label")
    model = dshift.select(with_notes(source), "label", target=target, committee=2, decide="f1:x", out="texts")
    save_answers(model, target, "texts")

    dshift.select(source, "label", committee=1, out="updated")
    moved = table(600, 2, 0)
    moved["label"] = moved.label.map({"x": "y", "y": "z", "z": "x"})
    save_answers(dshift.update("updated", moved, source=source), target, "updated")


def write_cells():
    source, query = tissue(60, 0, genes=40, batches="ab"), tissue(60, 1, types=range(5), genes=40, batches="c")
    query.write_h5ad("query.h5ad", compression="gzip")
    given = {"target": query, "target_labeled": query[:15], "domain": "batch", "committee": 1}
    model = dshift.select(source, "cell_type", out="cells", **given)
    model.write_predictions("query.h5ad", "labelled.h5ad")
    save_answers(model, query, "cells")


def write_pickles(source, target):
    X, U, y = source[list("abc")], target[list("abc")].fillna(0), source.label
    labels = {"X_labeled": U[:20], "y_labeled": target.label[:20]}
    estimators = {
        "default": dshift.ShiftClassifier(committee=2).fit(X, y, X_target=U, domains=source.site).realign(U + 3),
        "given": dshift.ShiftClassifier("subsets:2", committee=2).fit(X, y, X_target=U, **labels),
        "reweighted": dshift.ReweightedClassifier(LogisticRegression()).fit(X, y, X_target=U),
    }
    for name, estimator in estimators.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps((estimator, U.to_dict("list"), estimator.predict_proba(U))))


def write_job(source, target):
    source.to_csv("source.csv", index=False)
    target.assign(id=range(len(target))).to_csv("target.csv", index=False)
    Path("job.toml").write_text(JOB)
    run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 2)))
    dshift.score("predictions.csv", "target.csv", key="id", history="history")
    hide_this_folder()


def write_ledgers(source, _):
    """The first night's batch and predictions are gone, and most of its labels are yet to come."""
    source.to_csv("source.csv", index=False)
    dshift.select("source.csv", "label", candidates="subsets:1", out="run")
    Path("job.toml").write_text(NIGHTLY)
    for day, rows in ((1, 300), (2, 40), (3, 40)):
        batch = table(rows, 10 + day, 0).assign(id=1000 * day + np.arange(rows))
        batch.drop(columns="label").to_csv(f"batch-2030-01-0{day}.csv", index=False)
        if day == 1:
            batch[["id", "label"]][:50].to_csv("labels-2030-01-02.csv", index=False)
            batch[["id", "label"]][40:].to_csv("labels-2030-01-03.csv", index=False)
    for day in (1, 2):
        run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, day)))
    for gone in [*Path().glob("*-01-0[12].csv*"), Path("run/report.html")]:
        gone.unlink()
    cache = Cache(Location.of("cache"))
    for key in range(1, LOOSE_SHARDS + 2):
        cache.add(np.array([key]), np.full((1, 2), key))
    cache.holds(np.arange(1))  # merges the keys into an index
    hide_this_folder()


def write_nights(source, _):
    """The source is gone, the first night has been labelled again by a newer model, and some labels wait."""
    source.to_csv("source.csv", index=False)
    dshift.select("source.csv", "label", candidates="subsets:1", out="run")
    Path("job.toml").write_text(NIGHTLY)
    batches = {
        day: table(rows, 10 + day, 0).assign(id=1000 * day + np.arange(rows))
        for day, rows in ((1, 310), (2, 40), (3, 40))
    }
    batches[1]["label"] = np.where(batches[1].b > 0, "x", np.where(batches[1].b > -0.7, "y", "z"))
    for day, batch in batches.items():
        batch[:300].drop(columns="label").to_csv(f"batch-2030-01-0{day}.csv", index=False)
    pd.concat([batches[1][:250], batches[3]])[["id", "label"]].to_csv("labels-2030-01-02.csv", index=False)
    batches[1][["id", "label"]][240:].to_csv("labels-2030-01-03.csv", index=False)
    for day in (1, 2):
        run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, day)))
    batches[1].drop(columns="label").to_csv("batch-2030-01-01.csv", index=False)
    run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 1)), overwrite=True)
    for gone in [*Path().glob("*-01-0[12].csv*"), Path("run/report.html"), Path("source.csv")]:
        gone.unlink()
    hide_this_folder("/moved/")


def write_pooled(*_):
    """A job's model has been pooled twice, and its history has a track record."""
    table(300, 0, 0).to_csv("source.csv", index=False)
    dshift.select("source.csv", "label", committee=2, out="run")
    Path("job.toml").write_text(NIGHTLY)
    for day in (1, 2, 3, 4):
        batch = table(110, 10 + day, 0.2).assign(id=1000 * day + np.arange(110))
        batch.drop(columns="label").to_csv(f"batch-2030-01-0{day}.csv", index=False)
        batch[["id", "label"]].to_csv(f"labels-2030-01-0{day + 1}.csv", index=False)
    for day in (1, 2, 3):
        run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, day)))
    model = dshift.load("run")
    model.predict_frame("batch-2030-01-04.csv", probabilities=True).to_csv("answers.csv", index=False)
    for name in model.result["earlier"]:
        shutil.rmtree(f"run/models/{name}")
    for gone in [*Path().glob("*-01-0[123].csv*"), *Path().rglob("report.html")]:
        gone.unlink()
    hide_this_folder("/moved/")


def write_repaired(*_):
    """A model undoes one column of its target and does without another, and its history has a broken batch."""

    def faulty(rows):
        return rows.assign(a=100 * rows.a + 5000, b=np.nan)

    model = dshift.select(table(300, 0, 0), "label", target=faulty(table(200, 1, 0)), committee=2, out="run")
    for day in (1, 2):
        faulty(table(100, 10 + day, 0)).drop(columns="label").to_csv(f"batch-{day}.csv", index=False)
    model.check("batch-1.csv", history="history", date="2030-01-01")
    model.predict_frame("batch-2.csv", probabilities=True).to_csv("answers.txt", index=False)
    shutil.rmtree("run/sources")
    for page in Path().rglob("report.html"):
        page.unlink()
    hide_this_folder("/moved/")


def write_monitored(*_):
    """A backtest of a monitored model that drops, with the run and the history of the policy that never learns."""
    rows = table(1000, 0, 0).assign(week=np.arange(1000) // 200)
    scores = np.exp(2 * rows[list("abc")].to_numpy())
    rows[["px", "py", "pz"]] = (scores / scores.sum(axis=1, keepdims=True)).round(3)
    rows["decided"] = np.array(list("xyz"))[scores.argmax(axis=1)]
    rows.loc[(rows.week >= 2) & (rows.colour == "red"), "label"] = "x"
    options = {"scores": {name: f"p{name}" for name in "xyz"}, "decisions": "decided", "committee": 2}
    dshift.backtest(rows, "label", time="week", start=2, out="backtest", **options)
    rows[-200:].to_csv("late.csv", index=False)
    dshift.load("backtest/fixed/run").predict_frame("late.csv", probabilities=True).to_csv("answers.csv", index=False)
    for gone in ("updated", "updated-realigned", "data", "fixed/predictions", "fixed/run/sources", "fixed/run/batches"):
        shutil.rmtree(f"backtest/{gone}", ignore_errors=True)
    for gone in [*Path().rglob("report.html"), *Path().rglob("job.toml")]:
        gone.unlink()
    hide_this_folder("/moved/")


def write_dates(*_):
    """Of dates with the day first, of instants in two zones, and of texts that go on past 5,000 characters."""
    rng = np.random.default_rng(0)
    left = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(rng.integers(300 * 24, size=400), "h")
    came = left + pd.to_timedelta(hours := rng.integers(1, 90, 400), "h")
    rows = pd.DataFrame({"ordered": left.strftime("%a %d/%m/%Y %Hh%M"), "came": came.tz_convert("Europe/Paris")})
    rows["left"] = [time.tz_convert(rng.choice(["Asia/Tokyo", "America/Chicago"])).isoformat() for time in left]
    rows["note"] = [f"a parcel of some weight {hour // 30} went out" for hour in hours]
    estimator = dshift.ShiftClassifier(committee=3).fit(rows, (hours > 45) ^ (left.weekday > 4))
    later = rows[:20].assign(note=rows.note[:20] + " " * 5000 + "of weight 2", came=came[:20].astype(str))
    Path("dates.pickle").write_bytes(pickle.dumps((estimator, later.to_dict("list"), estimator.predict_proba(later))))


def write_systems(source, target):
    """Predictions in Delta and in a folder, and a file of metrics."""
    model, target = dshift.select(source, "label", candidates="subsets:1", out="run"), target.assign(id=range(60))
    model.write_predictions(target, "delta:delta", keep="id", date="2030-01-02", metrics="nightly.prom")
    model.write_predictions(target, "parts/", keep="id")
    target[["id", "label"]].to_csv("labels.csv", index=False)
    shutil.rmtree("run")
    hide_this_folder()


def hide_this_folder(replacement=""):
    for record in [*Path().rglob("*.json"), *Path().rglob("*.html")]:
        record.write_text(record.read_text().replace(f"{os.getcwd()}/", replacement))


if __name__ == "__main__":
    root, tables = Path(sys.argv[1]).resolve(), (table(120, 0, 0), table(60, 1, 0.5))
    tables[1].loc[0, "a"] = None
    writers = {"runs": write_runs, "cells": lambda *_: write_cells(), "pickles": write_pickles, "job": write_job}
    writers |= {
        "raw": write_texts_and_updates,
        "ledgers": write_ledgers,
        "nights": write_nights,
        "pooled": write_pooled,
        "repaired": write_repaired,
        "monitored": write_monitored,
        "dates": write_dates,
        "systems": write_systems,
    }
    for folder in sys.argv[2:] or writers:
        (root / folder).mkdir(parents=True)
        os.chdir(root / folder)
        writers[folder](*tables)
