"""Tables replayed as a nightly job with a history, under each policy and each way in which labels may come.

Each TABLE is a Parquet file with the columns `label` and `period`. The first six periods are the source, and each later
one is a night's batch. The peer is LightGBM, retrained every night on the same labels.
"""

import argparse
import datetime
import logging
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import dshift
from benchmarks.accuracy.domain_tables import brier, lightgbm

SOURCE_PERIODS = 6
ACCURACY = 0.9
POLICIES = ("fixed", "updated", "updated-realigned", "lightgbm")


def labelled_rows(batch, written, args):
    """Return the rows of a batch whose labels come."""
    if args.queue:
        return batch[written.review.to_numpy()]
    return batch.sample(frac=args.share, random_state=0).sort_index()


def night_of_dshift(model, batch, policy, folder, args):
    """Predict one batch, and return its figures and the rows whose labels will come."""
    period = int(batch.period.iloc[0])
    given = folder / f"batch-{period}.parquet"
    out = folder / f"predictions-{period}.parquet"
    batch.drop(columns="label").to_parquet(given, index=False)
    check = model.write_predictions(
        given,
        out,
        keep=["id"],
        probabilities=True,
        accept=ACCURACY,
        review=round(args.share * len(batch)) if args.queue else None,
        realign=policy.endswith("realigned"),
        history=folder / "history",
        date=datetime.date(2030, 1, 1) + datetime.timedelta(period),
    ).check
    written = pd.read_parquet(out)
    is_right = written.prediction.to_numpy() == batch.label.to_numpy()
    error = 1 - is_right.mean()
    accepted = is_right[written.accepted]
    slack = 2 * np.sqrt(ACCURACY * (1 - ACCURACY) / max(len(accepted), 1))
    proba = written[[f"probability_{label}" for label in model.classes]].to_numpy()
    figures = {
        "brier": brier(proba, model.classes, batch.label),
        "error": 100 * error,
        "miss": 100 * abs(check.target_error.estimate - error),
        "holds": 100 * (check.target_error.low <= error <= check.target_error.high),
        "width": 100 * (check.target_error.high - check.target_error.low),
        "accept fails": 100 * bool(len(accepted) and accepted.mean() < ACCURACY - slack),
        "accepted": 100 * written.accepted.mean(),
        "broken": 100 * (check.status == "broken"),
    }
    return figures, (out, labelled_rows(batch, written, args))


def replay_dshift(source, batches, policy, folder, args):
    """Yield each night's figures. A batch's labels are scored and learned before the batch `delay` nights later."""
    source.to_parquet(folder / "source.parquet", index=False)
    model = dshift.select(folder / "source.parquet", "label", time="period", ignore=["id"], out=folder / "run")
    waiting = []
    for batch in batches:
        if len(waiting) == args.delay:
            out, labelled = waiting.pop(0)
            late = out.with_name(f"late-{out.name}")
            dshift.score(out, labelled[["id", "label"]], key="id", history=folder / "history", out=late)
            if policy != "fixed":
                model = dshift.update(folder / "run", late)
        figures, pending = night_of_dshift(model, batch, policy, folder, args)
        waiting.append(pending)
        yield figures


def replay_lightgbm(source, batches, args):
    """Yield each night's figures of the peer, which gets a random sample in place of a queue."""
    for night, batch in enumerate(batches):
        come = [each.sample(frac=args.share, random_state=0) for each in batches[: max(0, night + 1 - args.delay)]]
        known = pd.concat([source, *come])
        features = known.columns.drop(["label", "period", "id"])
        proba, classes = lightgbm(known[features], known.label, batch[features])
        error = np.mean(np.asarray(classes)[proba.argmax(axis=1)] != batch.label)
        yield {"brier": brier(proba, classes, batch.label), "error": 100 * error}


def replay(file, policy, args):
    """Return the mean figures of one table under one policy."""
    table = pd.read_parquet(file)
    table["id"] = np.arange(len(table))
    source = table[table.period < SOURCE_PERIODS]
    batches = [batch for _, batch in table[table.period >= SOURCE_PERIODS].groupby("period")]
    start = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        if policy == "lightgbm":
            nights = pd.DataFrame(replay_lightgbm(source, batches, args))
        else:
            nights = pd.DataFrame(replay_dshift(source, batches, policy, Path(scratch), args))
    seconds = (time.process_time() - start) / len(batches)
    return {"policy": policy, "table": file.stem} | nights.mean().to_dict() | {"CPU seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    parser.add_argument("--policy", action="append", choices=POLICIES)
    parser.add_argument("--delay", type=int, default=1, help="the nights until a batch's labels can be used")
    parser.add_argument("--share", type=float, default=1.0, help="the share of each batch that gets labels")
    parser.add_argument("--queue", action="store_true", help="label the review queue, and not a random sample")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("dshift").setLevel(logging.ERROR)
    lines = pd.DataFrame([replay(file, policy, args) for policy in args.policy or POLICIES for file in args.tables])
    print(lines.round(2).to_string(index=False), end="\n\n")
    print(lines.drop(columns="table").groupby("policy", sort=False).mean().round(2).to_string())
