"""On real pairs: accuracy beside peers, how honest the estimates are, and what `ask` gains."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import dshift
from benchmarks.accuracy import pairs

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


def peers(data, pair, seed):
    """The peers see columns standardised by the source."""
    import skada

    task = pairs.split(data, pair, seed)
    scale = StandardScaler().fit(task.X).transform
    X, shown, test = map(scale, (task.X, task.shown, task.test))
    sizes, logistic = [len(X), len(shown)], partial(LogisticRegression, max_iter=500)
    coral = skada.make_da_pipeline(skada.CORALAdapter(), logistic())
    coral.fit(np.r_[X, shown], np.r_[task.y, np.full(len(shown), -1)], sample_domain=np.repeat([1, -2], sizes))
    weights = np.repeat([1, len(X) / 5 / LABELS], [len(X), LABELS])
    pooled = logistic().fit(np.r_[X, shown[:LABELS]], np.r_[task.y, task.shown_labels[:LABELS]], weights)
    answers = {
        "15-NN": KNeighborsClassifier(15).fit(X, task.y).predict(test),
        "logistic": logistic().fit(X, task.y).predict(test),
        "forest": RandomForestClassifier(random_state=0).fit(X, task.y).predict(test),
        "skada CORAL": coral.predict(test, sample_domain=np.full(len(test), -2)),
        "pooled logistic": pooled.predict(test),
        **{regime: fit(task, regime).predict(task.test) for regime in REGIMES},
    }
    return {name: 100 * np.mean(answer == task.test_labels) for name, answer in answers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["intervals", "asking", "peers"])
    parser.add_argument("--unlisted", action="store_true", help="the families' other pairs, in place of pairs.csv")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    chosen = (pairs.unlisted if args.unlisted else pairs.listed)(args.data)
    cases = [(pair, seed) for pair in chosen for seed in range(args.seeds)]
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(partial(globals()[args.part], args.data), *zip(*cases, strict=True)))
    table = pd.DataFrame(rows, [pair[0] for pair, _ in cases])
    print(f"{len(cases)} cases")
    print(table.groupby(level=0).mean().T.assign(mean=table.mean()).T.round(1).to_string())


if __name__ == "__main__":
    main()
