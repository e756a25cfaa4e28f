"""`update`, killed at random moments, on disk and on S3. It needs `weed` on PATH.

While it runs and after each kill, the run must predict exactly as the old model does, or as the new one. Run again,
it must end with the new one.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
from common import command, seconds_of
from seaweed import environment, seaweedfs

import dshift


def rows_of(count, seed, cause):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 3)), columns=list("abc"))
    return table.assign(label=table[cause] > 0)


def trials(root, folder, count):
    storage, rng, batch, seen = fsspec.url_to_fs(root)[0], random.Random(0), rows_of(200, 2, "b"), Counter()

    def fresh(name):
        storage.put(f"{folder}/first/", f"{root}/{name}/", recursive=True)
        return f"{root}/{name}"

    def answer(run):
        storage.invalidate_cache()
        return dshift.load(run).predict_proba(batch).tobytes()

    old = answer(calm := fresh("calm"))
    seconds = seconds_of(command("update", calm, folder / "late.parquet"))
    models = {old: "old", answer(calm): "new"}
    assert len(models) == 2, "The undisturbed update did not take over."
    for number in range(count):
        argv = command("update", run := fresh(number), folder / "late.parquet")
        # Starting Python takes the first part of the time, and the takeover is in the last.
        deadline = time.monotonic() + seconds * rng.triangular(0.3, 1.3, 1.1)
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while time.monotonic() < deadline and process.poll() is None:
                seen[f"meanwhile: {models.get(answer(run), 'WRONG')}"] += 1
                time.sleep(0.1)
            process.kill()
        seen[f"{'killed' if process.returncode else 'ended first'}: {models.get(answer(run), 'WRONG')}"] += 1
        seconds_of(argv)
        seen[f"run again: {'new' if models.get(answer(run)) == 'new' else 'WRONG'}"] += 1
    return dict(sorted(seen.items()))


def main(folder, count):
    rows_of(1000, 0, "a").to_parquet(folder / "source.parquet")
    rows_of(1000, 1, "b").to_parquet(folder / "late.parquet")
    dshift.select(folder / "source.parquet", "label", out=folder / "first")
    with seaweedfs(folder) as port:
        os.environ.update(environment(port))
        fsspec.filesystem("s3").mkdir("bucket")
        outcomes = {root: trials(root, folder, count) for root in (f"{folder}/runs", "s3://bucket/runs")}
    print(*outcomes.items(), sep="\n")
    raise SystemExit("WRONG" in str(outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12, help="on each kind of storage")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().trials)
