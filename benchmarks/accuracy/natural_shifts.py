"""On many small natural shifts: accuracy beside stock learners, harm from the target, and how honest the claims are."""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dshift
from benchmarks.accuracy import shift_tables
from benchmarks.accuracy.domain_accuracy import LABELS, pooled
from benchmarks.accuracy.domain_tables import brier, lightgbm


def plain_average(task):
    """LightGBM, extra trees and logistic regression, with equal weights."""
    dummies = pd.get_dummies(pd.concat([task.X, task.test]), dtype=float).to_numpy(float)
    known, test = np.split(dummies, [len(task.X)])
    answers = [lightgbm(pd.DataFrame(known), task.y, pd.DataFrame(test))[0]]
    forest = ExtraTreesClassifier(min_samples_leaf=3, max_features=0.5, random_state=0)
    for learner in (forest, LogisticRegression(max_iter=200)):
        model = make_pipeline(SimpleImputer(), StandardScaler(), FunctionTransformer(np.arcsinh), learner)
        answers.append(model.fit(known, task.y).predict_proba(test))
    return np.mean(answers, axis=0), np.unique(task.y)


def answers_of(task):
    """Each method's name, probabilities and classes, and what it claims of itself."""
    labels = {"X_labeled": task.shown[:LABELS], "y_labeled": task.shown_labels[:LABELS]}
    shown = {"X_target": task.shown}
    for name, given in {"source only": {}, "unlabelled": shown, "100 labels": shown | labels}.items():
        model = dshift.ShiftClassifier(random_state=0).fit(task.X, task.y, domains=task.domains, **given)
        claims = {key: 100 * model.result_["target_error"][key] for key in ("estimate", "low", "high")}
        claims["decided"] = 100 * model.result_["verdict"].startswith("decided")
        yield f"dshift, {name}", model.predict_proba(task.test), model.classes_, claims
    yield "plain average", *plain_average(task), {}
    yield "LightGBM, pooled with 100 labels", *pooled(lightgbm, task), {}


def scored(data, case):
    warnings.simplefilter("ignore")
    task, lines, alone = shift_tables.split(data, case), [], None
    for method, proba, classes, claims in answers_of(task):
        right = 100.0 * (classes[proba.argmax(axis=1)] == task.test_labels)
        alone = right if alone is None else alone
        line = {"method": method, "accuracy": right.mean(), "brier": brier(proba, classes, task.test_labels)}
        if claims:
            gains, error = right - alone, 100 - right.mean()
            line |= {
                "gain": gains.mean(),
                "harmed": 100 * (gains.mean() < -2 * max(1, gains.std() / len(gains) ** 0.5)),
            }
            line |= {"off by": abs(claims["estimate"] - error), "width": claims["high"] - claims["low"]}
            line |= {"holds": 100 * (claims["low"] <= error <= claims["high"]), "decided": claims["decided"]}
        lines.append(line)
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tasks.csv")
    parser.add_argument("--set-aside", action="store_true", help="score the tables that must never guide a design")
    parser.add_argument("--tasks", type=int, help="only the first so many")
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        answers = pool.map(partial(scored, args.data), shift_tables.listed(args.data, args.set_aside)[: args.tasks])
        methods = pd.DataFrame([line for lines in answers for line in lines]).groupby("method", sort=False)
    print(methods.mean().assign(worst=methods.gain.min(), tasks=methods.size()).round(1).to_string())
