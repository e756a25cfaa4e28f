"""What each step of adapting, and each guard on it, earns on many varied tasks.

A source is fitted once, and is adapted again with each thing switched off: to its target as it is, and to that target
cut down to two classes. Every other task keeps only a random half of its columns.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import domain_tables
import numpy as np
import pairs
import pandas as pd

import dshift
from dshift.adapting import fitting, validation
from dshift.adapting.strategies import STRATEGIES
from dshift.adapting.validation import Validation

SOURCE_ROWS, TARGET_ROWS, TARGETS_OF_A_FAMILY = 8000, 3000, 4
real_merits = Validation.merits


def forbidding(forbidden):
    def merits(*args):
        return np.where([bool(forbidden(steps)) for steps in STRATEGIES], -np.inf, real_merits(*args))

    return patch.object(Validation, "merits", merits)


@contextmanager
def left_alone():
    with forbidding(any), patch.object(fitting, "_wants_refit", lambda *_: False):
        yield


def switches():
    return {
        "everything": nullcontext(),
        "no adapting": left_alone(),
        "no aligning": forbidding(lambda steps: steps.scaling),
        "no class shares": forbidding(lambda steps: steps.prior),
        "no smoothing": forbidding(lambda steps: steps.structure == "smoothed"),
        "no self-training": forbidding(lambda steps: steps.structure == "self-trained"),
        "no refitting": patch.object(fitting, "_wants_refit", lambda *_: False),
        "always aligning": forbidding(lambda steps: steps != ("aligned", None, None)),
        "no averaging": patch.multiple(validation, CLOSE_ON_DOMAINS=1e-6, CLOSE_ON_MADE_UP=1e-6),
        "a loss counts as a gain": patch.object(validation, "HARM", 1),
        "no price on a step": patch.object(validation, "STEP_PRICE", 0),
        "no test for lacking classes": patch.object(Validation, "may_lack_classes", lambda *_: False),
        "no test for a stranded target": patch.object(fitting, "_is_stranded", lambda *_: False),
    }


def ablate(data, number, case):
    warnings.simplefilter("ignore")
    has_domains, rng = (data / "tasks.csv").exists(), np.random.default_rng(number)
    task = domain_tables.split(data, case, SOURCE_ROWS, TARGET_ROWS) if has_domains else pairs.split(data, case, 0)
    X, shown, test = map(pd.DataFrame, (task.X, task.shown, task.test))
    if number % 2:
        kept = np.sort(rng.permutation(X.shape[1])[: max(2, X.shape[1] // 2)])
        X, shown, test = (rows.iloc[:, kept] for rows in (X, shown, test))
    model = dshift.ShiftClassifier().fit(X, task.y, X_target=shown, domains=task.domains if has_domains else None)

    classes, lines = np.unique(task.test_labels), []
    cuts = {"whole": classes} | ({"two classes": rng.choice(classes, 2, replace=False)} if len(classes) > 2 else {})
    for cut, present in cuts.items():
        scored, line = np.isin(task.test_labels, present), {"task": " ".join(case), "target": cut}
        for name, switch in switches().items():
            with switch:
                adapted = model.realign(shown[np.isin(task.shown_labels, present)])
            line[name] = 100 * adapted.score(test[scored], task.test_labels[scored])
        lines.append(line)
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with pairs.csv, or with tasks.csv")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--csv", type=Path, help="also write every score here")
    args = parser.parse_args()
    if (args.data / "tasks.csv").exists():
        cases = domain_tables.every_target(args.data, TARGETS_OF_A_FAMILY)
    else:
        cases = pairs.listed(args.data)
    with ProcessPoolExecutor(args.processes) as pool:
        answers = pool.map(partial(ablate, args.data), range(len(cases)), cases)
        table = pd.DataFrame([line for lines in answers for line in lines])
    if args.csv:
        table.to_csv(args.csv, index=False)
    print(table.target.value_counts(), table.groupby("target").mean(numeric_only=True).T.round(2), sep="\n")
