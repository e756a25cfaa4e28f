"""Target accuracy on tables with several domains, beside LightGBM and CatBoost, all with default settings."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import dshift
from benchmarks.accuracy import domain_tables
from benchmarks.accuracy.domain_tables import brier, catboost, lightgbm

LABELS = 100


def with_dshift(task, unlabelled=False, labels=False):
    given = {"X_target": task.shown} if unlabelled else {}
    given |= {"X_labeled": task.shown[:LABELS], "y_labeled": task.shown_labels[:LABELS]} if labels else {}
    model = dshift.ShiftClassifier(random_state=0).fit(task.X, task.y, domains=task.domains, **given)
    return model.predict_proba(task.test), model.classes_


def source_only(peer, task):
    return peer(task.X, task.y, task.test)


def each_domain_scaled(peer, task):
    numbers = task.X.select_dtypes("number")
    floor, by_domain, shown = numbers.std() / 20 + 1e-9, numbers.groupby(task.domains), task.shown[list(numbers)]
    source = (numbers - by_domain.transform("mean")) / (by_domain.transform("std") + floor)
    test = (task.test[list(numbers)] - shown.mean()) / (shown.std() + floor)
    return peer(task.X.assign(**source), task.y, task.test.assign(**test))


def pooled(peer, task):
    """Together, the target's labels count for a fifth of the source."""
    weights = np.repeat([1, len(task.y) / 5 / LABELS], [len(task.y), LABELS])
    return peer(pd.concat([task.X, task.shown[:LABELS]]), np.r_[task.y, task.shown_labels[:LABELS]], task.test, weights)


METHODS = {
    "LightGBM": partial(source_only, lightgbm),
    "CatBoost": partial(source_only, catboost),
    "dshift, source only": with_dshift,
    "LightGBM, scaled": partial(each_domain_scaled, lightgbm),
    "dshift, unlabelled": partial(with_dshift, unlabelled=True),
    "LightGBM, pooled": partial(pooled, lightgbm),
    "dshift, labels": partial(with_dshift, unlabelled=True, labels=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tasks.csv")
    parser.add_argument("--only", action="append", choices=list(METHODS))
    parser.add_argument("--family", action="append")
    args, rows = parser.parse_args(), []
    for named in domain_tables.listed(args.data):
        if named[0] in (args.family or named[:1]):
            task = domain_tables.split(args.data, named)
            for method in args.only or METHODS:
                proba, classes = METHODS[method](task)
                accuracy = 100 * np.mean(classes[proba.argmax(axis=1)] == task.test_labels)
                rows.append((" ".join(named[:2]), method, accuracy, brier(proba, classes, task.test_labels)))
                print(*rows[-1], flush=True)
    table = pd.DataFrame(rows, columns=["task", "method", "accuracy", "brier"])
    print(table.groupby("method", sort=False)[["accuracy", "brier"]].mean().round(1))
