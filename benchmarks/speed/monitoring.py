"""Time and memory of `--scores`, `diagnose` and `backtest`, from files and from frames, on two workers of 1 GiB.

Each batch has `--rows` rows, and so has the source and the table of the backtest. Each step is a whole process. The
first row, `select` and `predict` with no monitored model, is the yardstick for the others.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.planted_causes import simulate
from benchmarks.common import command, watched

CLUSTER = ["--workers", "2", "--memory-limit", "1GiB"]
PERIODS = 10
JOB = """
[predict]
run = "run"
input = "{date}.parquet"
out = "said-{date}.parquet"
keep = ["id"]
probabilities = true
history = "history"

[score]
labels = "labels-{date-1}.parquet"
key = "id"
"""
FRAMES = """
import dshift, pandas as pd
cluster = dict(workers=2, memory_limit="1GiB")
if __name__ == "__main__":
    {}
"""
IN_PYTHON = {
    "select and check, frames": (
        'dshift.select(pd.read_parquet("source.parquet"), "label", scores={1: "score"}, out="of-frames", **cluster)'
        '.check(pd.read_parquet("late.parquet"))'
    ),
    "diagnose, a frame": 'dshift.load("run").diagnose(pd.read_parquet("late.parquet"), out="why.html")',
    "backtest, a frame": (
        'dshift.backtest(pd.read_parquet("periods.parquet"), "label", time="period", scores={1: "score"}, '
        'out="replayed-frame", **cluster)'
    ),
}


def write_inputs(rows, extra):
    """Write a source, two drifted batches, the first one's labels, and a table of periods."""
    source = simulate(rows, 0, extra=extra)
    source.to_parquet("source.parquet")
    source.assign(period=np.arange(rows) % PERIODS).to_parquet("periods.parquet")
    for day in (1, 2):
        batch = simulate(rows, day, "concept drift", extra).assign(id=day * rows + np.arange(rows))
        batch.drop(columns="label").to_parquet(f"2030-01-0{day}.parquet")
        batch[["id", "label"]].to_parquet(f"labels-2030-01-0{day}.parquet")
    batch.to_parquet("late.parquet")
    Path("job.toml").write_text(JOB)


def steps():
    """Return each step's processes."""
    select = ["select", "--source", "source.parquet", "--label", "label", *CLUSTER]
    scores = ["--scores", "1=score"]
    backtest = ["backtest", "--source", "periods.parquet", "--label", "label", "--time", "period", *scores]
    by_command = {
        "select and predict, no scores": [
            [*select, "--out", "plain"],
            ["predict", "plain", "late.parquet", "--out", "plain.parquet", *CLUSTER],
        ],
        "select and predict": [
            [*select, *scores, "--out", "run"],
            ["predict", "run", "late.parquet", "--out", "said.parquet", *CLUSTER],
        ],
        "two nights, with a diagnosis": [["run", "job.toml", "--date", f"2030-01-0{day}", *CLUSTER] for day in (1, 2)],
        "diagnose": [["diagnose", "run", "late.parquet", "--out", "why.html"]],
        "backtest": [[*backtest, "--out", "replayed", *CLUSTER]],
    }
    processes = {name: [command(*words) for words in commands] for name, commands in by_command.items()}
    return processes | {name: [[sys.executable, "-c", FRAMES.format(line)]] for name, line in IN_PYTHON.items()}


def main():
    """Print each step's seconds, their ratio to the first step's, its peak memory and its restarted workers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--extra", type=int, default=14, help="columns of noise, beside the seven others")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(args.rows, args.extra)
        yardstick = None
        for name, processes in steps().items():
            seconds, driver, tree, workers = np.array([watched(argv) for argv in processes]).T
            yardstick = yardstick or seconds.sum()
            print(
                f"{name}: {seconds.sum():.0f} s, {seconds.sum() / yardstick:.2f} of the first; peak GiB "
                f"{driver.max():.2f} driver, {tree.max():.2f} in all; {max(0, workers.max() - 2):.0f} restarted",
                flush=True,
            )
        assert "Why accuracy dropped" in Path("history/report.html").read_text()


if __name__ == "__main__":
    main()
