"""Whole processes on flights_3m beside scikit-learn on every core: `predict`, and `select` over 165 candidates."""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import command, seconds_of, timed

K = 201
FOUR_COLUMNS = [
    "hour,distance,origin_mean_delay_prev_hour,destination_mean_delay_prev_hour",
    "hour,weekday,origin_latitude,origin_longitude",
    "distance,weekday,origin_flights_prev_hour,destination_longitude",
]


def knn(source, columns):
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), KNeighborsClassifier(K, n_jobs=-1)).fit(source[columns], source.label)


def in_blocks(model, rows):
    return np.concatenate([model.predict(rows[i : i + 100_000]) for i in range(0, len(rows), 100_000)])


def peer_predict(data, columns, out):
    source, target = (
        pd.read_parquet(data / name, columns=[*columns, "label"]) for name in ("q1.parquet", "q2.parquet")
    )
    pd.DataFrame({"prediction": in_blocks(knn(source, columns), target[columns])}).to_parquet(out)


def select(data, out, *words):
    given = ("--source", data / "q1.parquet", "--target", data / "q2.parquet", "--label", "label", "--workers", 2)
    seconds = seconds_of(command("select", *given, "--out", out, *words))
    return seconds, json.loads((out / "result.json").read_text())


def predict(data, scratch):
    specs = [word for columns in FOUR_COLUMNS for word in ("--candidates", f"columns:{columns}")]
    seconds, result = select(data, scratch / "four", "--k", K, *specs)
    print(f"select, {len(FOUR_COLUMNS)} candidates: {seconds:.1f} s, {result['selected']['name']}")
    ours = seconds_of(command("predict", scratch / "four", data / "q2.parquet", "--out", scratch / "ours.parquet"))
    columns = ",".join(result["selected"]["columns"])
    theirs = seconds_of([sys.executable, "-m", __spec__.name, data, "--peer", columns, scratch / "theirs.parquet"])
    same = np.mean(np.equal(*(pd.read_parquet(scratch / f"{n}.parquet").prediction for n in ("ours", "theirs"))))
    print(f"predict: {ours:.1f} s; scikit-learn {theirs:.1f} s, {theirs / ours:.1f}x; the same label on {same:.3%}")


def search(data, scratch):
    source = pd.read_parquet(data / "q1.parquet").sample(frac=1, random_state=0)
    subsets, cut = list(itertools.combinations(source.columns.drop("label"), 3)), len(source) // 4
    tried = [list(subsets[i]) for i in np.random.default_rng(0).choice(len(subsets), 5, replace=False)]
    each = [timed(lambda c: in_blocks(knn(source[cut:], c), source[c][:cut]), columns)[0] for columns in tried]
    theirs = np.mean(each) * len(subsets)
    print(f"scikit-learn: {np.round(each)} s for five candidates, so {theirs:,.0f} s for {len(subsets)}", flush=True)
    results = {}
    for name, words in {"raced": (), "exhaustive": ("--exhaustive",)}.items():
        seconds, results[name] = select(data, scratch / name, "--candidates", "subsets:3", *words)
        print(f"{name}: {seconds:.1f} s, {theirs / seconds:.0f}x, {results[name]['selected']['name']}", flush=True)
    scores = {candidate["name"]: candidate["score"] for candidate in results["exhaustive"]["candidates"]}
    behind = max(scores.values()) - scores[results["raced"]["selected"]["name"]]
    print(f"the raced pick is {100 * behind:.2f} points behind")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of q1.parquet and q2.parquet")
    parser.add_argument("--only", choices=["predict", "search"])
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return peer_predict(args.data, args.peer[0].split(","), args.peer[1])
    with tempfile.TemporaryDirectory() as scratch:
        for part in (predict, search):
            if args.only in (None, part.__name__):
                part(args.data, Path(scratch))


if __name__ == "__main__":
    main()
