"""`diagnose` on simulated tables in which one cause of a drop, or none, has been planted.

The label follows `x0` and `x1`, and is noisier where `load` is high. `decoy` and the `extra` columns say nothing, and
`decoy` moves further than any other column whenever a cause is planted. Each seed has its own source and model.
"""

import argparse
import logging
import tempfile
import warnings

import numpy as np
import pandas as pd

import dshift

REGIONS = ["north", "south", "east", "west"]
# For each case: the cause that it plants, the column that is at fault, and the columns of its segment.
CASES = {
    "no change": (None, None, None),
    "harmless move": (None, None, None),
    "covariate shift": ("covariate_shift", "load", None),
    "concept drift": ("concept_shift", "x1", None),
    "new values": ("unsupported", "load", None),
    "new category": ("unsupported", "region", None),
    "noisy sensor": (None, "x0", None),
    "segment of a number": ("concept_shift", None, {"age"}),
    "segment of two columns": ("concept_shift", None, {"age", "region"}),
}


def simulate(rows, seed, case="no change", extra=3):
    """Return labelled rows with one case planted, and the probability that the user's own model gives class 1."""
    rng = np.random.default_rng([seed, list(CASES).index(case), rows])
    frame = pd.DataFrame(rng.normal(size=(rows, 4 + extra)))
    frame.columns = ["x0", "x1", "load", "decoy", *(f"extra{number}" for number in range(extra))]
    frame["age"] = rng.uniform(18, 80, rows).round()
    frame["region"] = rng.choice(REGIONS, rows)
    is_new = rng.random(rows) < 0.25
    if case != "no change":
        frame["decoy"] += 8
    if case == "covariate shift":
        frame["load"] += 1.2
    margin = 3 * frame.x0 + (-2 if case == "concept drift" else 2) * frame.x1
    label = rng.random(rows) < 1 / (1 + np.exp(-margin * 2.5 / (1 + np.exp(2 * frame.load - 1))))
    is_flipped = np.zeros(rows, bool)
    if case == "new values":
        frame.loc[is_new, "load"] -= 9
        is_flipped = is_new & (rng.random(rows) < 0.5)
    elif case == "new category":
        frame.loc[is_new, "region"] = "overseas"
        is_flipped = is_new & (rng.random(rows) < 0.5)
    elif case == "noisy sensor":
        frame["x0"] = 0.5 * frame.x0 + 0.87 * rng.normal(size=rows)
    elif case == "segment of a number":
        is_flipped = (frame.age > 70) & (rng.random(rows) < 0.4)
    elif case == "segment of two columns":
        is_flipped = (frame.age > 55) & (frame.region == "north") & (rng.random(rows) < 0.6)
    score = 1 / (1 + np.exp(-2 * frame.x0 - 1.5 * frame.x1))
    return frame.assign(label=(label ^ is_flipped).astype(int), score=score)


def judge(diagnosis, case):
    """Return what one diagnosis got right of a case."""
    cause, column, segment = CASES[case]
    change = diagnosis.error_change
    named = [set(each.columns) for each in diagnosis.segments]
    others = [name for name in change.intervals if name not in (cause, "total")]
    return {
        "change": 100 * change.total,
        "share of the cause": 100 * change[cause] / change.total if cause else np.nan,
        "others' intervals hold 0": 100
        * np.mean([change.intervals[name][0] <= 0 <= change.intervals[name][1] for name in others])
        if cause or not column
        else np.nan,
        "column first": 100 * (diagnosis.columns[0].name == column) if column else np.nan,
        "segment first": 100 * (named[:1] == [segment]) if segment else np.nan,
        "any segment": 100 * bool(named),
        "retraining helps": 100 * diagnosis.retraining.would_help,
    }


def main():
    """Print each case's mean figures, for dshift's own predictions and for the monitored model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--source-rows", type=int, default=8000)
    parser.add_argument("--rows", type=int, default=4000, help="labelled rows to diagnose")
    parser.add_argument("--extra", type=int, default=3, help="further columns of noise")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("dshift").setLevel(logging.ERROR)
    lines = []
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        source = simulate(args.source_rows, seed, extra=args.extra)
        with tempfile.TemporaryDirectory() as scratch:
            plain = dshift.select(source.drop(columns="score"), "label", out=f"{scratch}/plain")
            monitoring = dshift.select(source, "label", scores={1: "score"}, out=f"{scratch}/monitoring")
            for case in CASES:
                rows = simulate(args.rows, seed + 1000, case, args.extra)
                lines.append({"model": "dshift", "case": case} | judge(plain.diagnose(rows), case))
                lines.append({"model": "monitored", "case": case} | judge(monitoring.diagnose(rows).monitored, case))
    figures = pd.DataFrame(lines).groupby(["model", "case"], sort=False)
    least = figures["share of the cause"].min().rename("least share")
    print(figures.mean().join(least).sort_index(level=0, sort_remaining=False).round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
