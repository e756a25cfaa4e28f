"""Real source and target pairs: `pairs.csv` (family, source, target) beside `<family>/<domain>.parquet`."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    shown: np.ndarray  # half of the target
    shown_labels: np.ndarray
    test: np.ndarray  # the other half
    test_labels: np.ndarray


def listed(data):
    return list(pd.read_csv(data / "pairs.csv").itertuples(index=False, name=None))


def unlisted(data):
    """The other ordered pairs of the listed families' domains."""
    families = {family: sorted(path.stem for path in (data / family).glob("*.parquet")) for family, *_ in listed(data)}
    every = [(family, *pair) for family, domains in families.items() for pair in itertools.permutations(domains, 2)]
    return [pair for pair in every if pair not in listed(data)]


def split(data, pair, seed):
    rng, parts = np.random.default_rng(seed), []
    for domain, most in zip(pair[1:], (10_000, 4000), strict=True):
        table = pd.read_parquet(data / pair[0] / f"{domain}.parquet")
        table = table.iloc[rng.permutation(len(table))[:most]]
        parts.append((table.drop(columns="label").to_numpy(float), table.label.to_numpy()))
    (X, y), (T, t), half = *parts, len(parts[1][1]) // 2
    return Split(X, y, T[:half], t[:half], T[half:], t[half:])
