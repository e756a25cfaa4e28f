"""The default `select` and `predict` beside a LightGBM job, as whole processes on the same cores.

DATA holds flights_3m/{q1,q2}.parquet and domains/{hotels,sports}.parquet. PEER is a script that takes
`fit SOURCE MODEL` and `predict MODEL INPUT OUT`, and pickles (model, columns, categories).
"""

import argparse
import pickle
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

import dshift
from benchmarks.common import command, seconds_of

TARGETS = {"hotels": "resort2017", "sports": "p1"}
LEAST_LABELLED = 1_000_000


def tables(data, name):
    if name == "flights_3m":
        return tuple(pd.read_parquet(data / name / f"{quarter}.parquet") for quarter in ("q1", "q2"))
    table = pd.read_parquet(data / "domains" / f"{name}.parquet")
    return table[table.domain != TARGETS[name]], table[table.domain == TARGETS[name]].drop(columns="domain")


def in_memory(folder, rows, repeats):
    """The median milliseconds of dshift and of LightGBM, each from a frame of the user's own types."""
    ours, (theirs, columns, kinds) = dshift.load(folder / "run"), pickle.loads((folder / "peer.pkl").read_bytes())
    typed = rows[columns].astype(kinds)
    calls = (lambda: ours.predict_proba(rows), lambda: theirs.predict_proba(typed))
    return " against ".join(f"{1000 * np.median(timeit.repeat(call, number=1, repeat=repeats)):.2f}" for call in calls)


def compare(data, name, peer, folder, with_domains, words):
    source, target = tables(data, name)
    source.drop(columns="domain", errors="ignore").to_parquet(plain := folder / "source.parquet", index=False)
    source.to_parquet(folder / "domains.parquet", index=False)
    rows = target.drop(columns="label")
    rows.to_parquet(folder / "target.parquet", index=False)
    pd.concat([rows] * -(-LEAST_LABELLED // len(rows))).to_parquet(many := folder / "many.parquet", index=False)

    given = ("--source", folder / "domains.parquet", "--domain", "domain") if with_domains else ("--source", plain)
    given += ("--label", "label", "--target", folder / "target.parquet", "--out", folder / "run")
    select = seconds_of(command("select", *given, *words))
    predict = seconds_of(command("predict", folder / "run", many, "--out", folder / "ours.parquet", *words))
    fit = seconds_of([sys.executable, peer, "fit", plain, folder / "peer.pkl"])
    label = seconds_of([sys.executable, peer, "predict", folder / "peer.pkl", many, folder / "theirs.parquet"])
    ours, theirs = (
        100 * np.mean(pd.read_parquet(folder / f"{who}.parquet").prediction[: len(target)] == target.label.to_numpy())
        for who in ("ours", "theirs")
    )
    size = sum(path.stat().st_size for path in (folder / "run").rglob("*") if path.is_file())
    print(
        f"{name}: accuracy {ours:.2f} against {theirs:.2f}; select {select:.1f} s against {fit:.1f}; predict "
        f"{predict:.1f} s against {label:.1f} ({predict / label:.2f}x); both "
        f"{(select + predict) / (fit + label):.2f}x; "
        f"run {size / 1e6:.1f} MB; one row {in_memory(folder, rows[:1], 200)} ms; "
        f"5,000 rows {in_memory(folder, rows[:5000], 9)} ms",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--only", action="append", choices=["flights_3m", *TARGETS])
    parser.add_argument("--domains", action="store_true", help="give dshift the source's domains, where it has some")
    parser.add_argument("--workers", help="start a cluster of so many")
    parser.add_argument("--keep", type=Path, help="leave the files here")
    args = parser.parse_args()
    for name in args.only or ["flights_3m", *TARGETS]:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (args.keep or Path(scratch)) / name).mkdir(parents=True)
            words = ("--workers", args.workers) if args.workers else ()
            compare(args.data, name, args.peer, folder, args.domains and name in TARGETS, words)


if __name__ == "__main__":
    main()
