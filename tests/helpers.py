"""Made-up problems, independent answers, and ways to run the command."""

import contextlib
import importlib.util
import io
import itertools
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest

from dshift.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
DSHIFT = [sys.executable, "-m", "dshift"]
_ports = itertools.count(12_000 + os.getpid() % 80 * 100)


def figure1(panel, rows, seed=0):
    """The paper's Figure 1: a source and a target with columns x and y, of which y is always right."""
    rng = np.random.default_rng(seed)

    def domain(shifted):
        c, u, v = rng.integers(2, size=rows), rng.random(rows), rng.random(rows)
        x = {"a": u + 7 * shifted, "b": u + 4 * c + 12 * shifted, "c": u + 2 * (1 - c if shifted else c)}[panel]
        return pd.DataFrame({"x": x, "y": v + 2 * c, "label": c})

    return domain(False), domain(True)


def planted(rows, seed=0, shifted=False, columns=5):
    """The label is the sign of f0·f1, with 5% noise. f2 gives it away too, but moves in the target."""
    rng = np.random.default_rng([seed, shifted])
    X = rng.normal(size=(rows, columns))
    label = (X[:, 0] * X[:, 1] > 0) ^ (rng.random(rows) < 0.05)
    X[:, 2] += 3 * label + 12 * shifted
    return pd.DataFrame(X, columns=[f"f{i}" for i in range(columns)]).assign(label=np.where(label, "yes", "no"))


def blobs(rows, seed=0, shift=0.0):
    """Three classes that any sound method separates, in four columns."""
    rng = np.random.default_rng(seed)
    label = rng.integers(3, size=rows)
    X = rng.normal(size=(rows, 4)) + 6 * np.eye(4)[label] + shift
    return pd.DataFrame(X.round(3), columns=list("abcd")).assign(label=label)


def features(frame):
    return frame.drop(columns="label")


def brute_force(X, y, Q, k, classes, weights=None):
    """Counts, winners and the two distances by Definition 12, for rows that stand in their order."""
    X, Q = X.astype(np.float32), Q.astype(np.float32)
    squared = np.zeros((len(Q), len(X)), np.float32)
    for column in range(X.shape[1]):
        squared += (Q[:, column, None] - X[:, column]) ** 2
    nearest = np.argsort(squared, axis=1, kind="stable")[:, :k]
    counts = np.array([np.bincount(y[row], None if weights is None else weights[row], classes) for row in nearest])
    winners = [next(c for c in y[row] if count[c] == count.max()) for row, count in zip(nearest, counts, strict=True)]
    distances = np.sqrt(np.take_along_axis(squared, nearest, axis=1))
    return counts, np.array(winners), distances[:, 0], distances[:, -1]


def dshift(*words, status=0, cwd=".", env=None):
    """Runs the command in this process; or with `env`, in one of its own. `status` may be several."""
    words = list(map(str, words))
    if env is None:
        done = _in_process(words, cwd)
    else:
        done = subprocess.run([*DSHIFT, *words], capture_output=True, text=True, timeout=240, cwd=cwd, env=env)
    assert done.returncode in np.atleast_1d(status), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _in_process(words, cwd):
    out, err, log = io.StringIO(), io.StringIO(), logging.getLogger("dshift")
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "argv", ["dshift", *words]),
        mock.patch.multiple(log, handlers=[], propagate=log.propagate, level=log.level),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(words, ended.value.code, out.getvalue(), err.getvalue())


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def decisions(result):
    """All of a result that must repeat exactly."""
    return {key: result[key] for key in ("selected", "candidates", "committee", "verdict", "target_error", "classes")}


def absent(what):
    (pytest.fail if os.environ.get("DSHIFT_TEST_EVERYTHING") else pytest.skip)(f"{what} is not installed")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            absent(program)


def need_packages(*names):
    for name in names:
        if not importlib.util.find_spec(name):
            absent(name)


def free_port():
    """Below the range from which other sockets are numbered, so that none takes it before the server does."""
    return next(port for port in _ports if not listening(port))


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return answer


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_job(path, data, out, extra=""):
    """A job with every stage, and default settings, on the files of the `job_data` fixture."""
    path.write_text(f"""
[[ingest]]
input = "{data}/source.parquet"
out = "{out}/source.zarr"
label = "label"

[select]
source = "{out}/source.zarr"
target = "{data}/target.parquet"
label = "label"
out = "{out}/run"

[predict]
input = "{data}/target.parquet"
out = "{out}/predictions.parquet"
{extra}
""")
    return path


PAUSING = """
import logging, os, signal, sys
from dshift.cli.main import main

stages = [sys.argv.pop()]

def pause(record):
    if stages and getattr(record, "stage", "").startswith(stages[0]) and record.done:
        stages.clear()
        os.kill(os.getpid(), signal.SIGSTOP)
    return True

logging.getLogger("dshift").addFilter(pause)
main()
"""


def paused_in(job, stage, *options):
    """Start a job that stops itself after one task of a stage, so that no test races with it. `resume` goes on."""
    argv = [sys.executable, "-c", PAUSING, "run", str(job), "--log-format", "json", *map(str, options), stage]
    process = psutil.Popen(argv, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, start_new_session=True)
    until(lambda: process.status() in ("stopped", "zombie"), 240)
    assert process.status() == "stopped", process.communicate()[1]
    return process


def sites(rows, offsets, seed=0, names="ABCDEFGH"):
    """`blobs` from several sites, at each of which every column reads too high or too low by that site's offset."""
    parts = [blobs(rows, seed + i, shift=offset).assign(site=names[i]) for i, offset in enumerate(offsets)]
    return pd.concat(parts, ignore_index=True)


CELL_TYPES = np.array(["B", "CD4 T", "CD8/NK", "monocyte", "platelet"])


def tissue(cells, seed, types=range(4), depth=600, genes=300, batches="a"):
    """Raw counts of made-up cells. Each type raises its own genes, and each batch scales every gene its own way."""
    import anndata
    from scipy import sparse

    fixed, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    logs = fixed.normal(size=genes) + 2 * (fixed.random((len(CELL_TYPES), genes)) < 0.08)
    own, batch = rng.choice(list(types), cells), rng.integers(len(batches), size=cells)
    rates = np.exp(logs[own] + rng.normal(0, 0.3, (len(batches), genes))[batch])
    counts = rng.poisson(rates / rates.sum(axis=1, keepdims=True) * depth * rng.lognormal(0, 0.3, (cells, 1)))
    obs = pd.DataFrame(
        {"cell_type": CELL_TYPES[own], "batch": np.array(list(batches))[batch]}, [f"{seed}-{i}" for i in range(cells)]
    )
    return anndata.AnnData(
        sparse.csr_matrix(counts.astype(np.float32)), obs, pd.DataFrame(index=[f"GENE{i}" for i in range(genes)])
    )
