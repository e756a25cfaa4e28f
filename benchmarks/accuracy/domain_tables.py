"""Real tables with several domains: `tasks.csv` (family, target, sources) beside `<family>.parquet`.

Each table has a `label` and a `domain`. The sources are the "others", or the "earlier" ones by name.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Split(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    domains: np.ndarray
    shown: pd.DataFrame  # half of the target
    shown_labels: np.ndarray
    test: pd.DataFrame  # the other half
    test_labels: np.ndarray


def listed(data):
    return list(pd.read_csv(data / "tasks.csv", dtype=str).itertuples(index=False, name=None))


def every_target(data, most):
    """Each domain in turn as the target, up to so many of a family. A period needs two before it."""
    tasks = []
    for family, sources in {family: sources for family, _, sources in listed(data)}.items():
        names = sorted(pd.read_parquet(data / f"{family}.parquet", columns=["domain"]).domain.unique())
        names = names[2:] if sources == "earlier" else names
        tasks += [(family, name, sources) for name in names[:: -(-len(names) // most)]]
    return tasks


def split(data, task, source_rows=200_000, target_rows=20_000):
    family, name, sources = task
    table = pd.read_parquet(data / f"{family}.parquet").sample(frac=1, random_state=0, ignore_index=True)
    labels, domains = pd.factorize(table.pop("label"), sort=True)[0], table.pop("domain").to_numpy(str)
    source = np.flatnonzero(domains < name if sources == "earlier" else domains != name)[:source_rows]
    shown, test = np.array_split(np.flatnonzero(domains == name)[:target_rows], 2)
    halves = table.iloc[shown], labels[shown], table.iloc[test], labels[test]
    return Split(table.iloc[source], labels[source], domains[source], *halves)


def brier(proba, classes, labels):
    """Halved, and in points."""
    truth = np.asarray(classes) == np.asarray(labels)[:, None]
    return 50 * np.mean(((proba - truth) ** 2).sum(axis=1) + ~truth.any(axis=1))


def lightgbm(X, y, test, weights=None):
    """Its probabilities for the test rows, and its classes. Without a penalty it diverges on many classes."""
    from lightgbm import LGBMClassifier

    kinds = {name: pd.CategoricalDtype(X[name].dropna().unique()) for name in X.select_dtypes(exclude="number")}
    model = LGBMClassifier(reg_lambda=1, n_jobs=1, verbose=-1, random_state=0)
    return model.fit(X.astype(kinds), y, sample_weight=weights).predict_proba(test.astype(kinds)), model.classes_


def catboost(X, y, test, weights=None):
    from catboost import CatBoostClassifier

    blanks = dict.fromkeys(X.select_dtypes(exclude="number"), "")
    model = CatBoostClassifier(cat_features=list(blanks), verbose=False, allow_writing_files=False)
    return model.fit(X.fillna(blanks), y, sample_weight=weights).predict_proba(test.fillna(blanks)), model.classes_
