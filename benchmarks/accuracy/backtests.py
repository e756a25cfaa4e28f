"""`dshift backtest` on real tables, beside LightGBM that is retrained every night on the same labels.

Each TABLE is a Parquet file with the columns `label` and `period`. The first six periods are the source, and each later
one is a night's batch.
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import dshift
from benchmarks.accuracy.domain_tables import brier, lightgbm

SOURCE_PERIODS = 6
ACCEPT = 0.9  # as a backtest sets it


def judge_night(written, labels, check):
    """Return the figures of one night's predictions, given all their labels as text, and its status and estimate."""
    proba = written.filter(like="probability_")
    is_right = written.prediction.astype(str).to_numpy() == labels
    accepted = is_right[written.accepted]
    slack = 2 * np.sqrt(ACCEPT * (1 - ACCEPT) / max(len(accepted), 1))
    error = 1 - is_right.mean()
    estimated = check.target_error
    return {
        "brier": brier(proba.to_numpy(), proba.columns.str.removeprefix("probability_"), labels),
        "miss": 100 * abs(estimated.estimate - error),
        "holds": 100 * (estimated.low <= error <= estimated.high),
        "width": 100 * (estimated.high - estimated.low),
        "accepted": 100 * written.accepted.mean(),
        "accept fails": 100 * bool(len(accepted) and accepted.mean() < ACCEPT - slack),
        "broken": 100 * (check.status == "broken"),
    }


def nights_of_dshift(table, given, start, delay, folder, **options):
    """Yield each policy's figures of each night. The job gets the labels of `given`, and is judged by all."""
    result = dshift.backtest(given, "label", time="period", start=start, delay=delay, out=folder, **options)
    for policy in result.policies:
        for period in policy.periods:
            written = pd.read_parquet(folder / policy.name / "predictions" / f"{period.date}.parquet")
            figures = judge_night(written, table.label.to_numpy()[written.backtest_row], period)
            recommended = 100 * (policy.name == result.recommended)
            yield {"policy": policy.name, "period": period.period, **figures, "recommended": recommended}


def nights_of_lightgbm(table, given, start, delay):
    """Yield the peer's figures of each night."""
    features = table.columns.drop(["label", "period"])
    periods = np.unique(table.period)
    for index in np.flatnonzero(periods >= start):
        known = given[(given.period <= periods[index - delay]) & given.label.notna()]
        batch = table[table.period == periods[index]]
        proba, classes = lightgbm(known[features], known.label, batch[features])
        yield {"policy": "lightgbm", "period": periods[index], "brier": brier(proba, classes, batch.label)}


def replay(table, source_periods=SOURCE_PERIODS, delay=1, share=1.0, **options):
    """Return a frame of each policy's nights. Only a `share` of each batch gets its labels."""
    table = table.astype({"label": str}).reset_index(drop=True)
    periods = np.unique(table.period)
    is_labeled = (table.period < periods[source_periods]) | (np.random.default_rng(0).random(len(table)) < share)
    given = table.assign(label=table.label.where(is_labeled))
    start = periods[source_periods + delay - 1]  # by when the labels of all the source's periods have come
    with tempfile.TemporaryDirectory() as scratch:
        own = list(nights_of_dshift(table, given, start, delay, Path(scratch), **options))
    return pd.DataFrame([*own, *nights_of_lightgbm(table, given, start, delay)])


def print_means(nights):
    """Print each table's Brier scores, and every figure's mean over the tables."""
    by_table = nights.drop(columns="period").groupby(["policy", "table"], sort=False).mean()
    print(by_table.brier.unstack(0).round(2).to_string(), end="\n\n")
    print(by_table.groupby("policy", sort=False).mean().round(2).to_string())


def quieten():
    warnings.simplefilter("ignore")
    logging.getLogger("dshift").setLevel(logging.ERROR)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    parser.add_argument("--delay", type=int, default=1, help="the nights until a batch's labels can be used")
    parser.add_argument("--share", type=float, default=1.0, help="the share of each batch that gets labels")
    parser.add_argument("--csv", type=Path, help="also write every night's figures here")
    args = parser.parse_args()
    quieten()
    nights = pd.concat(
        replay(pd.read_parquet(file), delay=args.delay, share=args.share).assign(table=file.stem)
        for file in args.tables
    )
    if args.csv:
        nights.to_csv(args.csv, index=False)
    print_means(nights)
