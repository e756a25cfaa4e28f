"""What each step of adapting earns. A source is fitted once, and adapted again with each step forbidden."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pairs
import pandas as pd

import dshift
from dshift.adapting.strategies import STRATEGIES
from dshift.adapting.validation import Validation

FORBIDDEN = {
    "everything": lambda steps: False,
    "no scaling for each domain": lambda steps: steps.scaling,
    "no class shares": lambda steps: steps.shares,
    "no smoothing": lambda steps: steps.structure == "smoothed",
    "no self-training": lambda steps: steps.structure == "self-trained",
    "no adapting": any,
}
real_merits = Validation.merits


def unvalidated(validation, *_):
    """Always scale for each domain, as a pipeline that adapts on faith would."""
    return np.array([0.0 if steps == ("aligned", None, None) else -np.inf for steps in STRATEGIES])


def without(forbidden, validation, *args):
    return np.where([bool(forbidden(steps)) for steps in STRATEGIES], -np.inf, real_merits(validation, *args))


def ablate(model, shown, test, labels):
    changes = {name: partial(without, forbidden) for name, forbidden in FORBIDDEN.items()} | {
        "no validation": unvalidated
    }
    row = {}
    for name, merits in changes.items():
        with patch.object(Validation, "merits", lambda *args, merits=merits: merits(*args)):
            row[name] = 100 * model.realign(shown).score(test, labels)
    return row


def on_pair(data, pair):
    task = pairs.split(data, pair, 0)
    return ablate(
        dshift.ShiftClassifier().fit(task.X, task.y, X_target=task.shown), task.shown, task.test, task.test_labels
    )


def on_domains(data, task):
    family, name, sources = task
    table = pd.read_parquet(data / f"{family}.parquet").sample(frac=1, random_state=0)
    domain = table.pop("domain").astype(str)
    chosen = (domain < name if sources == "earlier" else domain != name).to_numpy()
    source, target = table[chosen][:20_000], table[domain == name][:8000]
    (X, shown, test) = (own.drop(columns="label") for own in (source, target[::2], target[1::2]))
    model = dshift.ShiftClassifier().fit(X, source.label, X_target=shown, domains=domain[chosen][:20_000])
    return ablate(model, shown, test, target.label[1::2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with pairs.csv, or with tasks.csv (family, target, sources)")
    data = parser.parse_args().data
    if (data / "tasks.csv").exists():
        run, cases = on_domains, list(pd.read_csv(data / "tasks.csv", dtype=str).itertuples(index=False, name=None))
    else:
        run, cases = on_pair, pairs.listed(data)
    with ProcessPoolExecutor() as pool:
        print(pd.DataFrame(pool.map(partial(run, data), cases)).mean().round(1).to_string())
