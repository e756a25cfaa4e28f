"""The default job, with a target and domains, on many made-up rows and on workers of 1 GiB.

For each size it prints the time, the CPU time for each row, the memory, the most files that were held, the replay
of the tasks on more workers, and the plan for a billion rows.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import command, report
from benchmarks.speed.replay import replay, speed_ups

GROUP_ROWS = 125_000


def write_rows(path, rows, columns, sites):
    """Each site's sensors read a little too high or too low."""
    names, rng = [*(f"f{i}" for i in range(columns)), "site", "label"], np.random.default_rng(sites[0])
    schema = pa.schema(zip(names, [*[pa.float32()] * columns, pa.int8(), pa.bool_()], strict=True))
    offsets = rng.normal(scale=0.2, size=(columns, len(sites))).astype(np.float32)
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
        for _ in range(rows // GROUP_ROWS):
            X, site = rng.standard_normal((columns, GROUP_ROWS), np.float32), rng.integers(len(sites), size=GROUP_ROWS)
            label = X[0] * X[1] + np.sin(2 * X[2]) + X[3:8].sum(axis=0) / 3 + rng.normal(scale=0.5, size=GROUP_ROWS) > 0
            writer.write_table(pa.table([*(X + offsets[:, site]), np.array(sites, "i1")[site], label], schema=schema))


def measured(name, argv, workers, rows, folder, record):
    counts, ended, before = [0], threading.Event(), sum(os.times()[2:4])

    def count_files():
        while not ended.wait(1):
            counts.append(sum(len(files) for _, _, files in os.walk(folder)))

    threading.Thread(target=count_files, daemon=True).start()
    report(name, [*argv, "--workers", str(workers), "--memory-limit", "1GiB"], workers)
    ended.set()
    stages, cpu = json.loads(record.read_text())["stages"], sum(os.times()[2:4]) - before
    tasks = sum(len(stage["seconds"]) for stage in stages)
    print(f"  {1e6 * cpu / rows:.2f} CPU microseconds a row; {tasks} tasks; at most {max(counts)} files")
    print(f"  replayed here: {replay(stages, 1):.0f} s on 1 worker, {replay(stages, 2):.0f} s on 2")
    print(f"  replayed in a cloud: {speed_ups(stages)}", flush=True)


def planned_tasks(source, target, copies):
    """By `select --dry-run`, on folders that hold so many links to each table."""
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        for table in (source, target):
            (folder := Path(scratch, table.stem)).mkdir()
            for number in range(copies):
                os.link(table, folder / f"{number}.parquet")
        given = ("--source", "source", "--target", "target", "--label", "label", "--domain", "site", "--out", "run")
        plan = subprocess.check_output(command("select", *given, "--dry-run"), cwd=scratch, text=True)
    return re.search(r"Tasks.* ([\d,]+)", plan)[1]


def share_right(predictions, target):
    said = pq.read_table(predictions)["prediction"].to_numpy()[:GROUP_ROWS]
    return np.mean(said == pq.ParquetFile(target).read_row_group(0, ["label"])["label"].to_numpy()[: len(said)])


def peer(folder, source, target, workers):
    argv = [sys.executable, "-m", "benchmarks.speed.dask_peer", "--workers", str(workers)]
    report("LightGBM on Dask, fit", [*argv, "fit", source, folder / "peer.pkl"], workers)
    report("LightGBM on Dask, predict", [*argv, "predict", folder / "peer.pkl", target, folder / "peer"], workers)
    print(f"  {share_right(folder / 'peer' / 'part.0.parquet', target):.1%} right")


def job(folder, rows, columns, workers, with_peer):
    source, target, run, out = (folder / name for name in ("source.parquet", "target.parquet", "run", "out"))
    write_rows(source, rows, columns, range(6))
    write_rows(target, rows, columns, range(6, 8))
    given = ("--source", source, "--target", target, "--label", "label", "--domain", "site", "--out", run)
    measured(f"select, {rows:,} x {columns}", command("select", *given), workers, rows, run, run / "result.json")
    planned = [planned_tasks(source, target, copies) for copies in (1, 10**9 // rows)]
    print(f"  planned: {planned[0]} tasks, and {planned[1]} for a billion rows")
    if with_peer:
        peer(folder, source, target, workers)
    source.unlink()
    (folder / "job.toml").write_text(f'[predict]\nrun = "{run}"\ninput = "{target}"\nout = "{out}/parts/"')
    measured("predict", command("run", folder / "job.toml"), workers, rows, out, out / "parts.json")
    right = share_right(out / "parts" / "part-000000.parquet", target)
    learned = json.loads((run / "result.json").read_text())["budget"]["rows"]
    print(f"  {right:.1%} right, having learned from {learned:,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=float, help="of rows, in the source and in the target")
    parser.add_argument("columns", type=int)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--peer", action="store_true", help="also run LightGBM's Dask mode on as many workers")
    parser.add_argument("--keep", type=Path, help="leave the files in this new folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job(Path(scratch), round(1e6 * args.millions), args.columns, args.workers, args.peer)
        if args.keep:
            shutil.move(scratch, args.keep)
