"""The default job, again and again, on S3 behind a proxy that injects faults, and killed at random moments.

Each trial is rerun until it ends well. It must then have the result and the predictions of an undisturbed run, must
never have done a finished task again, and must have touched no neighbouring key. It needs `weed` on PATH.
"""

import argparse
import contextlib
import io
import json
import os
import random
import signal
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd

from benchmarks.common import command
from benchmarks.faults.flaky_proxy import FlakyProxy
from benchmarks.faults.seaweed import environment, seaweedfs

JOB = """
[select]
source = "s3://bucket/data/source.parquet"
target = "s3://bucket/data/target.csv.gz"
label = "label"
out = "s3://{out}/run"

[predict]
input = "s3://bucket/data/target.csv.gz"
out = "s3://{out}/p[1].parquet"
"""
NEIGHBOURS = ("p1.parquet", "p[1].parquet.bak", "run-old/result.json", "run/notes.txt", "run/work/mine.txt")
DECISIONS = ("selected", "candidates", "committee", "verdict", "target_error", "classes")
# An outage is long enough to outlast the retries, so that some jobs must exit 1.
FAULT_SHARE, OUTAGE_REQUESTS, MOST_ATTEMPTS = 0.01, 40, 12
# Short time-outs, and no retries below s3fs's own, so that more faults reach dshift, and sooner.
IMPATIENT = {"FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": 3, "retries": {"max_attempts": 0}}})}


def write_inputs(s3):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1200)
    table = pd.DataFrame(rng.normal(size=(1200, 4)) + 2 * np.eye(4)[labels], columns=list("abcd"))
    s3.pipe_file("bucket/data/source.parquet", table[:800].assign(label=labels[:800]).to_parquet())
    (table[800:] + 1).to_csv(packed := io.BytesIO(), index=False, compression="gzip")
    s3.pipe_file("bucket/data/target.csv.gz", packed.getvalue())


def outcome(s3, out):
    result = json.loads(s3.cat_file(f"{out}/run/result.json"))
    predictions = pd.read_parquet(io.BytesIO(s3.cat_file(f"{out}/p[1].parquet")))
    return {key: result[key] for key in DECISIONS}, predictions.to_dict("list")


def attempt(job, proxy, kill_at, options):
    """Run the job once. It is killed, with any workers, when the proxy gets that request."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "DASK_SCHEDULER"))}
    env = clean | environment(proxy.server_port) | IMPATIENT
    with subprocess.Popen(
        command("run", job, *options),
        env=env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:

        def kill():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        proxy.alarm = kill_at, kill
        try:
            log = process.communicate(timeout=900)[1]
        finally:
            proxy.alarm = None, None
            kill()
    return process.returncode, log


def finished_tasks(done):
    """The checkpoints that were written. Only those are looked for before they are."""
    sought = {key for method, key, _ in done if method == "HEAD" and key.endswith(".out") and "/work/" in key}
    return {key for method, key, status in done if method == "PUT" and status == 200} & sought


def trial(seed, s3, port, folder, expected, requests):
    """Returns counts of what happened, and what went wrong."""
    rng, out, counts, wrong = random.Random(seed), f"bucket/trial{seed}", Counter(), []
    (job := folder / f"{seed}.toml").write_text(JOB.format(out=out))
    neighbours = {f"{out}/{name}" for name in NEIGHBOURS}
    for key in neighbours:
        s3.pipe_file(key, b"mine")
    options, kills, finished = ("--workers", 2) if seed % 10 == 9 else (), rng.choice([0, 1, 1, 2]), set()
    with FlakyProxy(port, seed) as proxy:
        proxy.share = FAULT_SHARE
        for number in range(MOST_ATTEMPTS):
            first, start = len(proxy.done), proxy.requests + rng.randrange(requests)
            proxy.outage = range(start, start + OUTAGE_REQUESTS * (not number and rng.random() < 0.3))
            kill_at = proxy.requests + rng.randrange(requests // (number + 1)) if number < kills else None
            status, log = attempt(job, proxy, kill_at, options)
            proxy.outage = range(0)
            counts[f"exit {status}"] += 1
            written = finished_tasks(proxy.done[first:])
            wrong += [f"{key} was finished, and was done again" for key in written & finished]
            finished |= written
            if status not in (0, 1, -signal.SIGKILL) or "Traceback" in log:
                wrong.append(f"status {status}: {log[max(0, log.find('Traceback') - 300) :][:3000]}")
            if not status:
                break
        proxy.shutdown()
    counts += {"finished tasks": len(finished), "requests": proxy.requests} | dict(proxy.faults)
    if status or outcome(s3, out) != expected:
        wrong.append(f"it never ended: {log[-500:]}" if status else "the result or the predictions differ")
    touched = {key for method, key, _ in proxy.done if method in ("PUT", "DELETE")} & neighbours
    wrong += [f"{key} was touched" for key in neighbours if key in touched or s3.cat_file(key) != b"mine"]
    return counts, [f"trial {seed}: {fault}" for fault in wrong]


def main(folder, seeds, at_once):
    with seaweedfs(folder) as port:
        os.environ.update(environment(port))
        s3 = fsspec.filesystem("s3", use_listings_cache=False)
        s3.mkdir("bucket")
        write_inputs(s3)
        (job := folder / "calm.toml").write_text(JOB.format(out="bucket/calm"))
        with FlakyProxy(port, 0) as proxy:
            status, log = attempt(job, proxy, None, ())
            proxy.shutdown()
        if status or not finished_tasks(proxy.done):
            raise SystemExit(f"The undisturbed run failed, or wrote no checkpoint:\n{log}")
        expected, total, failed = outcome(s3, "bucket/calm"), Counter(), 0
        with ThreadPoolExecutor(at_once) as pool:
            for counts, wrong in pool.map(lambda seed: trial(seed, s3, port, folder, expected, proxy.requests), seeds):
                total, failed = total + counts, failed + bool(wrong)
                print(*wrong, sep="\n", end="\n" if wrong else ".", flush=True)
    print(f"\n{len(seeds) - failed} of {len(seeds)} trials passed. {dict(sorted(total.items()))}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), range(arguments.first_seed, arguments.first_seed + arguments.trials), arguments.at_once)
