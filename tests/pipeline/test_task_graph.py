"""Tasks wait for their declared inputs, and for nothing else: on threads, and on a real Dask cluster."""

import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

import dshift
from dshift.data.files.location import Location
from dshift.runtime import executor as executors
from dshift.runtime.executor import open_executor
from dshift.runtime.workers import ClusterOptions
from tests.helpers import planted, until


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None) as own:
        yield own


@pytest.fixture(params=["threads", "dask"])
def start(request):
    if request.param == "threads":
        return partial(open_executor, ClusterOptions(workers=2, in_process=True), 0)
    return partial(open_executor, ClusterOptions(scheduler=request.getfixturevalue("cluster").scheduler_address), 0)


def total(own, inputs, log=None):
    if log:
        with Path(log).open("a") as file:
            print(own, file=file)
    return own + sum(output.load() for output in inputs)


def once_there(folder, pattern):
    until(lambda: any(folder.glob(pattern)), 30)
    return 1


def test_a_random_graph_gives_what_a_loop_does(start, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "MIN_WINDOW", 4)
    rng, outputs, expected = random.Random(0), [], []
    with start() as executor:
        for stage in range(6):
            inputs = [rng.sample(range(len(outputs)), min(len(outputs), 3)) for _ in range(8)]
            calls = {i: partial(total, i, [outputs[place] for place in places]) for i, places in enumerate(inputs)}
            expected += [i + sum(expected[place] for place in places) for i, places in enumerate(inputs)]
            outputs += executor.submit("Adding", calls, Location.of(tmp_path / str(stage))).values()
        assert executor.results(outputs) == expected
        assert executor.finish().stages[-1].inputs == inputs


def test_a_task_starts_while_the_stage_before_it_is_unfinished(start, tmp_path):
    folder = Location.of(tmp_path)
    with start() as executor:
        calls = {"slow": partial(once_there, tmp_path, "later-*.out"), "quick": partial(total, 2, [])}
        first = executor.submit("Fitting", calls, folder)
        executor.submit_one("Embedding", partial(total, 1, [first["quick"]]), folder / "later")
        assert executor.result(first["slow"]) == 1


def test_an_output_that_was_not_declared_cannot_be_read(tmp_path):
    with open_executor(ClusterOptions(in_process=True), 0) as executor:
        hidden = executor.submit_one("Adding", int, Location.of(tmp_path / "one"))
        with pytest.raises(RuntimeError, match="no declared input"):
            executor.run_one("Peeking", lambda: hidden.load())


def test_the_failure_of_a_task_that_is_not_waited_for_ends_the_job(start, tmp_path):
    with pytest.raises(ValueError, match="oops"), start() as executor:
        executor.submit_one("Failing", partial(int, "oops"), Location.of(tmp_path / "never"))
        executor.run_one("Adding", int)
        executor.finish()


def test_a_rerun_makes_only_the_outputs_that_are_missing_or_damaged(start, tmp_path):
    folder, log = Location.of(tmp_path), tmp_path / "log"
    for _ in range(2):
        log.write_text("")
        with start() as executor:
            first = executor.submit("Adding", {i: partial(total, i, [], log) for i in (1, 2, 4)}, folder)
            large = executor.submit_one("Counting", partial(np.arange, 10**5), folder / "large")
            last = executor.submit_one("Summing", partial(total, 8, [*first.values(), large], log), folder / "8")
            np.testing.assert_array_equal(executor.result(last), np.arange(10**5) + 15)
        Path(first[2].file.url).write_bytes(b"damaged")
        Path(last.file.url).unlink()
    assert log.read_text().split() == ["2", "8"]


def test_each_candidate_is_embedded_from_its_own_fit_under_names_that_say_so(cluster, tmp_path):
    with Client(cluster, set_as_default=False) as client, get_task_stream(client) as stream:
        model = dshift.select(planted(400), "label", out=tmp_path / "run", scheduler=cluster.scheduler_address)
    assert {"split_sample", "fit", "embed", "evaluate", "stack_members", "save_model"} <= {
        t["key"].split("-")[0] for t in stream.data
    }
    names = [stage["stage"] for stage in model.result["stages"] for _ in stage["seconds"]]
    embedding = next(stage for stage in model.result["stages"] if stage["stage"] == "Embedding")
    fits = [[task for task in inputs if names[task] == "Fitting maps"] for inputs in embedding["inputs"]]
    assert not embedding["awaited"] and all(len(own) == 1 for own in fits) and len(np.unique(fits)) == len(fits) > 3


def test_blas_has_one_thread_until_the_last_task_ends():
    script = """
import contextlib
from threadpoolctl import threadpool_info
from dshift.runtime.threads import one_thread
def threads():
    return {pool["num_threads"] for pool in threadpool_info()}
first, second = contextlib.ExitStack(), contextlib.ExitStack()
first.enter_context(one_thread()), second.enter_context(one_thread())
import scipy.linalg
import os, subprocess, sys
first.close()
assert threads() == {1}
second.close()
assert threads() == {2}
"""
    if os.cpu_count() < 2:
        pytest.skip("BLAS has one thread anyway")
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
