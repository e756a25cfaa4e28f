"""What unlabelled rows cost when the target is cut down to one or two of its classes."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import dshift

CUTS, SOURCE_ROWS = 8, 30_000


def gains(data, case):
    family, name, with_domains = case
    table = pd.read_parquet(data / f"{family}.parquet").sample(frac=1, random_state=0)
    source, target = table[table.domain != name][:SOURCE_ROWS], table[table.domain == name][:20_000]
    X, U = (own.drop(columns=["label", "domain"]) for own in (source, target))
    fit = partial(dshift.ShiftClassifier().fit, X, source.label, domains=source.domain if with_domains else None)
    alone = (fit().predict(U) == target.label).to_numpy()
    # `realign` makes the choice that `fit` would make for that target, without fitting the source again.
    model, rng, found = fit(X_target=U[:500]), np.random.default_rng(0), []
    for cut in range(CUTS):
        rows = np.flatnonzero(target.label.isin(rng.choice(target.label.unique(), 1 + cut % 2, replace=False)))
        shown, scored = rows[::2], rows[1::2]
        if len(shown) < 30:  # too few for `realign`
            adapted = dshift.ShiftClassifier().fit(
                X, source.label, X_target=U.iloc[shown], domains=source.domain if with_domains else None
            )
        else:
            adapted = model.realign(U.iloc[shown])
        found.append(adapted.score(U.iloc[scored], target.label.iloc[scored]) - alone[scored].mean())
    return {"family": family, "with domains": with_domains, "gain": 100 * np.mean(found)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tasks.csv")
    data = parser.parse_args().data
    tasks = pd.read_csv(data / "tasks.csv", dtype=str).itertuples(index=False)
    cases = [
        (family, name, flag)
        for family, name, _ in tasks
        if family in ("sports", "myo_emg", "spoken_digits")
        for flag in (False, True)
    ]
    with ProcessPoolExecutor() as pool:
        print(
            pd.DataFrame(pool.map(partial(gains, data), cases)).pivot_table("gain", "family", "with domains").round(1)
        )
