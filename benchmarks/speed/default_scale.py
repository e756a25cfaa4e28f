"""The default path on made-up tables that strain memory, on workers of 1 GiB."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import command, report, seconds_of

SMALL_WORKERS = ("--workers", 2, "--memory-limit", "1GiB")


def job(name, folder, source, target):
    source.to_parquet(folder / "source.parquet")
    target.to_parquet(folder / "target.parquet")
    given = ("--source", folder / "source.parquet", "--target", folder / "target.parquet", "--label", "label")
    report(f"{name}, select", command("select", *given, "--out", folder / "run", *SMALL_WORKERS))
    report(
        f"{name}, predict",
        command("predict", folder / "run", folder / "target.parquet", "--out", folder / "p.parquet", *SMALL_WORKERS),
    )
    print(f"  accuracy {np.mean(pd.read_parquet(folder / 'p.parquet').prediction == target.label.to_numpy()):.3f}")


def classes(folder, rng):
    centres, labels = 2 * rng.normal(size=(1000, 16)), rng.integers(1000, size=350_000)
    table = pd.DataFrame(centres[labels] + rng.normal(size=(len(labels), 16))).add_prefix("f").assign(label=labels)
    job("1,000 classes, 300,000 rows to label", folder, table[:50_000], table[50_000:])


def categories(folder, rng):
    codes = rng.integers(50, size=(300_000, 60))
    table = pd.DataFrame(
        {f"c{i}": pd.Categorical.from_codes(own, [f"v{j}" for j in range(50)]) for i, own in enumerate(codes.T)}
    )
    table["label"] = rng.normal(size=(5, 50))[np.arange(5), codes[:, :5]].sum(axis=1) > 0
    job("60 columns of 50 categories", folder, table[:200_000], table[200_000:])


SPARSE = """
import sys, numpy as np, scipy.sparse as sp, dshift
rng = np.random.default_rng(0)
y = rng.integers(3, size=110_000)
words = np.minimum(rng.zipf(1.3, (len(y), 60)) + 20 * y[:, None] * (rng.random((len(y), 60)) < 0.1), 50_000) - 1
X = sp.csr_array((np.ones(words.size, "f4"), (np.repeat(np.arange(len(y)), 60), words.ravel())), (len(y), 50_000))
model = dshift.select(X[:100_000], y[:100_000], out=sys.argv[1], workers=2, memory_limit="1GiB")
assert np.mean(model.predict(X[100_000:]) == y[100_000:]) > 0.8
"""


def sparse(folder, _):
    report("sparse 100,000 x 50,000", [sys.executable, "-c", SPARSE, folder / "run"])


def embeddings(folder, rng, count=500_000):
    labels = rng.integers(4, size=count)
    arrays = {"X": np.zeros((count, 1), np.float32), "label": labels}
    for name, noise in (("good", 0.05), ("fair", 0.1), ("poor", 0.2)):
        cluster = np.where(rng.random(count) < noise, rng.integers(4, size=count), labels) + 4 * rng.integers(
            100, size=count
        )
        arrays[name] = rng.standard_normal((400, 384), np.float32)[cluster] + rng.standard_normal(
            (count, 384), np.float32
        )
    np.savez(folder / "table.npz", **arrays)
    seconds_of(command("ingest", folder / "table.npz", folder / "table.zarr", "--label", "label"))
    specs = [word for name in ("poor", "good", "fair") for word in ("--candidates", f"embedding:{name}")]
    for more, engine in itertools.product(((), ("--exhaustive",)), ("auto", "exact")):
        run = folder / f"{engine}{len(more)}"
        given = ("--source", folder / "table.zarr", "--label", "label", "--engine", engine, "--out", run, *more)
        before = os.times()
        seconds = seconds_of(command("select", *given, *specs))
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        first = json.loads((run / "result.json").read_text())["candidates"][0]
        print(
            f"--engine {engine} {' '.join(more)}: {seconds:.0f} s, {cpu:.0f} s of CPU, {first['name']}, scored on "
            f"{first['rows']:,} rows by {first['engine']}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (classes, categories, sparse, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(parts))
    for name in parser.parse_args().only or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), np.random.default_rng(0))
