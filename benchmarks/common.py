"""What the benchmarks share: data, clocks and a way to run the command as users do."""

import contextlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil


def shifted_clusters(rows, queries, width, seed=0):
    """Rows in 50 Gaussian clusters with noisy labels; the queries come from the same clusters, moved."""
    rng = np.random.default_rng(seed)
    centres, shift = rng.normal(scale=3, size=(50, width)), rng.normal(size=width)
    cluster = rng.integers(50, size=rows)
    X = (centres[cluster] + rng.normal(size=(rows, width))).astype(np.float32)
    Q = (centres[rng.integers(50, size=queries)] + rng.normal(size=(queries, width)) + shift).astype(np.float32)
    y = (cluster + (X[:, 0] > centres[cluster, 0]) + (rng.random(rows) < 0.1)) % 2
    return X, y.astype(np.int32), Q


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    answer = function(*args, **kwargs)
    return time.perf_counter() - start, answer


def command(*words):
    return [sys.executable, "-m", "dshift", *map(str, words)]


def seconds_of(argv):
    """Of a whole process. Nothing watches it, as that would take a share of the cores."""
    return timed(subprocess.run, argv, check=True, capture_output=True)[0]


def watched(argv):
    """Run a process; return its seconds, its own peak memory, its tree's peak in GiB, and the workers started."""
    with tempfile.TemporaryFile("w+") as log:
        start, process = time.perf_counter(), psutil.Popen(argv, stdout=log, stderr=log)
        own, tree, workers = 0, 0, set()
        while (status := process.poll()) is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                workers |= {member.pid for member in family if "spawn_main" in " ".join(member.cmdline())}
                sizes = [member.memory_info().rss for member in family]
                own, tree = max(own, sizes[0]), max(tree, sum(sizes))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        log.seek(0)
        text = log.read()
    if status:
        raise SystemExit(f"{argv} failed:\n{text}")
    return seconds, own / 2**30, tree / 2**30, len(workers)


def report(name, argv, workers=2):
    """Run a process that should start so many workers, and print what `watched` saw."""
    seconds, driver, tree, started = watched(argv)
    memory = f"peak GiB {driver:.2f} driver, {tree:.2f} in all"
    print(f"{name}: {seconds:.0f} s; {memory}; {started - workers} workers restarted", flush=True)
