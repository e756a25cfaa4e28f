"""dshift's weights beside skada's on a known ratio, and their effect on real pairs."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import skada
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy import pairs
from benchmarks.common import timed
from dshift import ReweightedClassifier

ROWS = 5000  # skada's kernel methods are quadratic


def curved(rows, seed, shifted):
    """A boundary that no line fits everywhere, and that one fits well where the target lies."""
    rng = np.random.default_rng([seed, shifted])
    X = rng.normal([1, 0], [0.4, 1], (rows, 2)) if shifted else rng.normal(size=(rows, 2))
    return X, (X[:, 1] > X[:, 0] ** 2 - 1).astype(int)


def ours(X, y, target):
    return ReweightedClassifier(DummyClassifier()).fit(X, y, X_target=target).weights_


def theirs(adapter):
    def weigh(X, y, target):
        domain = np.r_[np.ones(len(X), int), np.full(len(target), -2)]
        both, labels = np.r_[X, target], np.r_[y, np.full(len(target), -1)]
        return adapter.fit_transform(both, labels, sample_domain=domain)[1]["sample_weight"][: len(X)]

    return weigh


def known_ratio():
    methods = {
        "dshift": ours,
        "skada discriminator": theirs(skada.DiscriminatorReweightAdapter()),
        "skada Gaussian": theirs(skada.GaussianReweightAdapter()),
        "skada kernel density": theirs(skada.DensityReweightAdapter()),
        "skada nearest neighbour": theirs(skada.NearestNeighborReweightAdapter()),
        "skada KLIEP": theirs(skada.KLIEPReweightAdapter(gamma=1.0, random_state=0)),
    }
    (X, y), target, test = curved(ROWS, 0, False), curved(ROWS, 0, True), curved(100_000, 1, True)
    truth = np.exp(X[:, 0] ** 2 / 2 - (X[:, 0] - 1) ** 2 / 0.32) / 0.4
    plain, best = (LogisticRegression().fit(*rows).score(*test) for rows in ((X, y), target))
    print(f"accuracy {plain:.3f} trained on the source, {best:.3f} on the target")
    ours(X[:100], y[:100], target[0][:100])  # load the compiled kernels
    for name, weigh in methods.items():
        seconds, weights = timed(weigh, X, y, target[0])
        weights = weights / weights.mean()
        closed = (LogisticRegression().fit(X, y, sample_weight=weights).score(*test) - plain) / (best - plain)
        error = np.abs(weights - truth).mean()
        print(f"{name}: mean weight error {error:.3f}, {seconds:.2f} s, {closed:.0%} of the gap closed")


def known_cells():
    """The source's 20 cells have shares in the ratio 20 : 19 : … : 1, and the target's are even, so w is 10.5."""
    rng, rows = np.random.default_rng(0), 10**6
    source, target = rng.choice(20, (rows, 1), p=np.arange(20, 0, -1) / 210), rng.integers(20, size=(rows, 1))
    model = ReweightedClassifier(DummyClassifier(), discrete=[0]).fit(source, source[:, 0] % 2, X_target=target)
    distance = np.abs(np.bincount(source[model.accepted_, 0]) / model.accepted_.sum() - 0.05).sum() / 2
    print(f"{rows:,} discrete rows: w = {model.result_['weight_ratio']:.2f}, total variation {distance:.4f}")


def real_pairs(data):
    rows = {}
    for pair in pairs.listed(data):
        task = pairs.split(data, pair, 0)
        X, shown, test = map(StandardScaler().fit(task.X).transform, (task.X, task.shown, task.test))
        learner = LogisticRegression(max_iter=300)
        row = rows[" ".join(pair)] = {"plain": 100 * learner.fit(X, task.y).score(test, task.test_labels)}
        try:
            model = ReweightedClassifier(learner).fit(X, task.y, X_target=shown)
        except ValueError as error:
            row["note"] = str(error)[:25]
            continue
        row |= {
            "reweighted": 100 * model.score(test, task.test_labels),
            "unsupported": model.result_["unsupported_mass"],
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.round(2).to_string())
    done = table.dropna(subset="reweighted")
    print(f"{len(done)} pairs not refused: {done.plain.mean():.1f} plain, {done.reweighted.mean():.1f} reweighted")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real pairs")
    warnings.simplefilter("ignore")
    known_cells()
    known_ratio()
    if data := parser.parse_args().data:
        real_pairs(data)
