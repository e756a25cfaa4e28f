"""Seeded simulations of rows as users have them: repeated customers, a review queue, and updates from few labels."""

import argparse
import itertools
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import dshift

QUEUE = 0.15


def customers(rng, count):
    traits = rng.normal(size=(count, 6))
    risk = traits[:, 0] + traits[:, 1] * traits[:, 2] / 2 + rng.logistic(size=count)
    return pd.DataFrame(traits, columns=list("abcdef")).assign(
        customer_id=[f"C{number:09}" for number in rng.choice(10**9, count)], left=risk > 0
    )


def visits(rng, people, each):
    """A customer's rows differ by a little noise, and share their label."""
    rows = people.loc[people.index.repeat(each)].sample(frac=1, random_state=rng).reset_index(drop=True)
    rows[list("abcdef")] += rng.normal(scale=0.05, size=(len(rows), 6))
    return rows


def held_out_accuracy(seeds):
    for each, returning, has_id in itertools.product((1, 5, 20), (False, True), (True, False)):
        misses = []
        for rng in map(np.random.default_rng, range(seeds)):
            known = customers(rng, 10_000 // each if each > 1 else 4000)
            later = known if returning else customers(rng, 4000)
            source, target = visits(rng, known, each), visits(rng, later, 1)
            columns = [*"abcdef", *["customer_id"] * has_id]
            model = dshift.ShiftClassifier().fit(source[columns], source.left, X_target=target[columns])
            misses.append(100 * (model.result_["quality"]["accuracy"] - model.score(target[columns], target.left)))
        who = f"{each} rows each, {'returning' if returning else 'new'}, {'an' if has_id else 'no'} id"
        print(f"{who}: held-out less true accuracy {np.round(misses, 1)}", flush=True)


def payments(rng, rows, turn=0.0):
    """About one in sixteen is a fraud. `turn` moves the weight from one column to another."""
    X = rng.normal(size=(rows, 4))
    risk = 2 * np.cos(turn) * X[:, 0] + 2 * np.sin(turn) * X[:, 3] + X[:, 1] - 4.3 + rng.logistic(size=rows)
    return pd.DataFrame(X, columns=list("abcd")).assign(id=np.arange(rows), y=np.where(risk > 0, "fraud", "fine"))


def reviewed(model, batch, folder):
    """Label the batch, and score its queue alone."""
    batch.drop(columns="y").to_parquet(file := folder / "batch.parquet")
    model.write_predictions(file, out := folder / "out.parquet", keep=["id"], review=round(QUEUE * len(batch)))
    said = pd.read_parquet(out)
    return said, dshift.score(out, batch[said.review][["id", "y"]], key="id", out=folder / "late.parquet")


def queue_ranges(folder, nights):
    rng, lines = np.random.default_rng(0), []
    model = dshift.select(payments(rng, 6000), "y", ignore=["id"], decide="recall:fraud=0.7", out=folder / "run")
    for _ in range(nights):
        said, scored = reviewed(model, batch := payments(rng, 4000), folder)
        is_fraud, (low, high) = batch.y == "fraud", scored["classes"][1]["ranges"]["recall"]
        recall, error = np.mean(said.prediction[is_fraud] == "fraud"), np.mean(said.prediction != batch.y)
        line = {"recall's range holds": low <= recall <= high, "its width": high - low}
        low, high = scored["error"]["low"], scored["error"]["high"]
        line |= {"the error's range holds": low <= error <= high, "and its width": high - low}
        lines.append(line | {"frauds in the queue": said.review[is_fraud].mean()})
    print(pd.DataFrame(lines).mean().round(3).to_string(), flush=True)


def twelve_nights(folder, seeds):
    for seed, turn in itertools.product(range(seeds), (0.0, 0.8)):
        rng, run = np.random.default_rng(seed), folder / f"run-{seed}-{turn}"
        payments(rng, 6000).to_parquet(source := folder / "source.parquet")
        model = dshift.select(source, "y", ignore=["id"], decide="f1:fraud", out=run)
        shutil.copytree(run, f"{run}-first")
        for _ in range(12):
            reviewed(model, payments(rng, 4000, turn), folder)
            model = dshift.update(run, folder / "late.parquet")
        compared = dshift.compare(run, f"{run}-first", test := payments(rng, 40_000, turn))
        error, claimed = np.mean(model.predict(test) != test.y), model.result["target_error"]
        print(
            f"turn {turn}: F1 {compared['run']:.3f}, and {compared['other']:.3f} never updated; error {error:.3f}, "
            f"said {claimed['low']:.3f} to {claimed['high']:.3f}",
            flush=True,
        )


def ranges_after_updates(folder, trials):
    """The pool is judged on 25 to 100 rows, where luck has most say."""
    rng, held = np.random.default_rng(0), []

    def table(rows, turn):
        X = rng.normal(size=(rows, 3))
        risk = 1.5 * (np.cos(turn) * X[:, 0] + np.sin(turn) * X[:, 1]) + rng.logistic(size=rows)
        return pd.DataFrame(X, columns=list("abc")).assign(y=risk > 0)

    table(300, 0).to_parquet(source := folder / "small.parquet")
    dshift.select(source, "y", out=folder / "small")
    for trial in range(trials):
        turn, run = rng.choice([0, 0.5, 1]), shutil.copytree(folder / "small", folder / f"small-{trial}")
        model, test = dshift.update(run, table(rng.choice([100, 200, 400]), turn)), table(20_000, turn)
        if "update" in model.result:
            claimed = model.result["target_error"]
            held.append(claimed["low"] <= np.mean(model.predict(test) != test.y) <= claimed["high"])
    print(f"After {len(held)} takeovers in {trials} updates, the error's range held {np.mean(held):.0%} of the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["groups", "queue", "nights", "ranges"])
    parts = parser.parse_args().parts
    warnings.simplefilter("ignore")
    logging.getLogger("dshift").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        measures = {
            "groups": lambda: held_out_accuracy(3),
            "queue": lambda: queue_ranges(Path(scratch), 200),
            "nights": lambda: twelve_nights(Path(scratch), 2),
            "ranges": lambda: ranges_after_updates(Path(scratch), 120),
        }
        for part in parts:
            measures[part]()
