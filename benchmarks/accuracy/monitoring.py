"""Estimating the metrics of a user's own model on batches that have no labels yet: dshift beside NannyML.

Each TABLE is a Parquet file with the columns `label` and `period`. The user's model is a LightGBM of the first four
periods. The next two are dshift's source and NannyML's reference, and each later one is a batch. NannyML pins older
libraries, so `--nannyml` names the Python of an environment of its own.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score

import dshift
from benchmarks.accuracy.backtests import SOURCE_PERIODS, quieten
from benchmarks.accuracy.domain_tables import lightgbm

TRAINING_PERIODS = 4
METRICS = ["accuracy", "auc", "f1"]


def with_scores(table):
    """Return the periods after the model's own, with its scores and its decisions; and its classes."""
    table = table.assign(label=pd.factorize(table.label, sort=True)[0])
    features = table.columns.drop(["label", "period"])
    training = table[table.period < TRAINING_PERIODS]
    rows = table[table.period >= TRAINING_PERIODS].reset_index(drop=True)
    proba, classes = lightgbm(training[features], training.label, rows[features])
    rows = rows.assign(**{f"score_{code}": column for code, column in zip(classes, proba.T, strict=True)})
    return rows.assign(decision=classes[proba.argmax(axis=1)]), classes.tolist()


def judged_classes(classes):
    """Return the classes whose AUC and F1 are averaged: the second of two, or else all of the model's."""
    return classes[1:] if len(classes) == 2 else classes


def measured(batch, classes):
    """Return what a batch's labels show. A class that it lacks has no AUC."""
    judged = judged_classes(classes)
    aucs = [
        roc_auc_score(batch.label == code, batch[f"score_{code}"]) for code in judged if (batch.label == code).any()
    ]
    f1 = f1_score(batch.label, batch.decision, labels=judged, average="macro", zero_division=0)
    return {"accuracy": np.mean(batch.decision == batch.label), "auc": np.mean(aucs), "f1": f1}


def estimated(monitored, classes):
    """Return the same metrics from what a check says of the monitored model."""
    expected = pd.DataFrame(monitored["expected"]).set_index("name").reindex(judged_classes(classes))
    error = monitored["target_error"]
    figures = {"accuracy": 1 - error["estimate"], "auc": expected.auc.mean(), "f1": expected.f1.fillna(0).mean()}
    return figures | {"low": 1 - error["high"], "high": 1 - error["low"]}


def estimates_of_dshift(rows, classes, folder):
    """Yield dshift's estimates: by each job of a backtest, and by the fixed run with no history."""
    scores = {code: f"score_{code}" for code in classes}
    given = rows.drop(columns="decision")
    dshift.backtest(given, "label", time="period", start=SOURCE_PERIODS, scores=scores, out=folder)
    periods = np.unique(rows.period[rows.period >= SOURCE_PERIODS])
    for policy in ("updated", "fixed"):
        files = sorted((folder / policy / "history" / "batches").glob("*.json"))
        for period, file in zip(periods, files, strict=True):
            monitored = json.loads(file.read_text())["monitored"]
            yield {"method": f"dshift, {policy}", "period": period} | estimated(monitored, classes)
    model = dshift.load(folder / "fixed" / "run")
    for period in periods:
        check = model.check(given[given.period == period].drop(columns="label"))
        yield {"method": "dshift, no late labels", "period": period} | estimated(check.monitored, classes)


def compare(file, nannyml):
    """Return each method's misses on each batch of one table, in points."""
    rows, classes = with_scores(pd.read_parquet(file))
    truth = pd.DataFrame({period: measured(batch, classes) for period, batch in rows.groupby("period")}).T
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        estimates = [pd.DataFrame(estimates_of_dshift(rows, classes, folder / "backtest"))]
        if nannyml:
            rows.filter(regex="^(score_.*|decision|label|period)$").to_csv(folder / "rows.csv", index=False)
            peer = Path(__file__).with_name("nannyml_peer.py")
            subprocess.run([nannyml, peer, folder / "rows.csv", str(SOURCE_PERIODS), folder / "out.csv"], check=True)
            estimates.append(pd.read_csv(folder / "out.csv"))
    estimates.append(
        truth.shift().loc[SOURCE_PERIODS:].rename_axis("period").reset_index().assign(method="last measured")
    )
    found = pd.concat(estimates, ignore_index=True)
    true = truth.loc[found.period].reset_index(drop=True)
    misses = 100 * (found[METRICS] - true).abs()
    holds = 100.0 * true.accuracy.between(found.low, found.high).where(found.low.notna())
    return misses.assign(
        holds=holds.astype(float), width=100 * (found.high - found.low), method=found.method, table=file.stem
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    parser.add_argument("--nannyml", metavar="PYTHON")
    parser.add_argument("--csv", type=Path, help="also write every miss here")
    args = parser.parse_args()
    quieten()
    misses = pd.concat(compare(file, args.nannyml) for file in args.tables)
    if args.csv:
        misses.to_csv(args.csv, index=False)
    by_table = misses.groupby(["method", "table"], sort=False).mean()
    print(by_table.accuracy.unstack(0).round(1).to_string(), end="\n\n")
    print(by_table.groupby("method", sort=False).mean().round(1).to_string())
