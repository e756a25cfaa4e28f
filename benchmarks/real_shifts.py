"""On real pairs: how honest the error estimates are, what `ask` gains, and what each part of `auto` earns."""

import argparse
import contextlib
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pairs
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dshift
from dshift.maps import automatic
from dshift.pipeline.search import first_round
from dshift.selection.column_search import search_columns

LABELS = 25
REGIMES = ("source only", "unlabeled", "25 labels")


def fit(task, regime, labeled=slice(LABELS), **settings):
    shown = {"X_target": task.shown} if regime != "source only" else {}
    if regime == "25 labels":
        shown |= {"X_labeled": task.shown[labeled], "y_labeled": task.shown_labels[labeled]}
    return dshift.ShiftClassifier(**settings).fit(task.X, task.y, **shown)


def accuracy(model, task):
    return 100 * model.score(task.test, task.test_labels)


def judged(result, truth):
    error = result["target_error"]
    return {
        "interval covers": 100 * (error["low"] <= truth <= error["high"]),
        "interval width": 100 * (error["high"] - error["low"]),
        "mean absolute error": 100 * abs(error["estimate"] - truth),
        "bias": 100 * (error["estimate"] - truth),
    }


def intervals(data, pair, seed):
    task = pairs.split(data, pair, seed)
    model = fit(task, "25 labels")
    return judged(model.result_, 1 - accuracy(model, task) / 100)


def asking(data, pair, seed):
    """The label-free estimate, and the labels that the same run asks for."""
    task = pairs.split(data, pair, seed)
    with tempfile.TemporaryDirectory() as run:
        model = dshift.select(task.X, task.y, target=task.shown, out=run)
        asked, missed = model.ask(LABELS), np.mean(model.predict(task.test) != task.test_labels)
    chosen = {"random labels": slice(LABELS), "asked labels": asked}
    return judged(model.result, missed) | {
        name: accuracy(fit(task, "25 labels", rows), task) for name, rows in chosen.items()
    }


def without(word):
    return patch.multiple(
        automatic,
        **{name: [r for r in getattr(automatic, name) if not word(" ".join(r))] for name in ("NARROW", "WIDE")},
    )


ABLATIONS = {
    "everything": contextlib.nullcontext,
    "no committee": lambda: patch("dshift.selection.committee.AUTOMATIC_COMMITTEE", 1),
    "no column search": lambda: patch("dshift.pipeline.search.stages.LEAST_SEARCHED_ROWS", np.inf),
    "no per-domain scaling": lambda: without(lambda name: "per-domain" in name),
    "no CORAL": lambda: without(lambda name: "coral" in name),
    "no Hellinger views": lambda: without(lambda name: "hellinger" in name),
    "no compressed views": lambda: without(lambda name: "compressed" in name),
    "no logits": lambda: without(lambda name: "logits" in name),
    "no shift-LDA": lambda: without(lambda name: "shift-lda" in name),
    "no self-training": lambda: without(lambda name: "self-trained" in name),
    "no agreement or coverage": lambda: patch(
        "dshift.selection.committee.contraction_scores", lambda found, *_: np.zeros(len(found))
    ),
    "no voting labels": lambda: patch("dshift.selection.committee.LABEL_SHARES", (0.0,)),
}

# The first regime in which a part is used at all.
FIRST_MATTERS = {"no voting labels": 2} | dict.fromkeys(
    ["no per-domain scaling", "no CORAL", "no shift-LDA", "no self-training", "no agreement or coverage"], 1
)


def remembered(function, key):
    """A candidate's evidence, like the column search, is the same in every ablation."""
    answers = {}

    def call(*args):
        if key(*args) not in answers:
            answers[key(*args)] = function(*args)
        return answers[key(*args)]

    return call


def ablation(data, pair, seed):
    task, row = pairs.split(data, pair, seed), {}
    for regime in REGIMES:
        with (
            patch.object(first_round, "weigh", remembered(first_round.weigh, lambda recipe, *_: recipe.name)),
            patch("dshift.pipeline.search.stages.search_columns", remembered(search_columns, lambda *_: None)),
            patch("dshift.pipeline.search.stages.describe", lambda *_: {"leaks": {}}),
        ):
            for name, change in ABLATIONS.items():
                if REGIMES.index(regime) < FIRST_MATTERS.get(name, 0):
                    row[name, regime] = row["everything", regime]
                    continue
                with change():
                    row[name, regime] = accuracy(fit(task, regime), task)
    return row


def unlisted(data, pair, seed):
    task = pairs.split(data, pair, seed)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    row = {"logistic regression": accuracy(peer.fit(task.X, task.y), task)}
    weights = np.r_[np.ones(len(task.y)), np.full(LABELS, len(task.y) / 5 / LABELS)]
    peer.fit(
        np.r_[task.X, task.shown[:LABELS]],
        np.r_[task.y, task.shown_labels[:LABELS]],
        logisticregression__sample_weight=weights,
    )
    return (
        row | {"pooled logistic regression": accuracy(peer, task)} | {r: accuracy(fit(task, r), task) for r in REGIMES}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["intervals", "asking", "ablation", "unlisted"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    chosen = (pairs.unlisted if args.part == "unlisted" else pairs.listed)(args.data)
    cases = [(pair, seed) for pair in chosen for seed in range(args.seeds)]
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(partial(globals()[args.part], args.data), *zip(*cases, strict=True)))
    table = pd.DataFrame(rows, [pair[0] for pair, _ in cases])
    print(f"{len(cases)} cases")
    if args.part != "ablation":
        print(table.groupby(level=0).mean().T.assign(mean=table.mean()).round(1).to_string())
        return
    table.columns = pd.MultiIndex.from_tuples(table.columns)
    print(table.mean().unstack().loc[list(ABLATIONS), list(REGIMES)].round(1).to_string())
    change = table.T.groupby(level=0, sort=False).mean().T
    change = change.sub(change["everything"], axis=0)
    left_out = pd.DataFrame({family: change.drop(family).mean() for family in set(change.index)})
    print("\nMean change over the regimes, with each family left out in turn:")
    print(left_out.agg(["min", "max"], axis=1).round(2).to_string())


if __name__ == "__main__":
    main()
