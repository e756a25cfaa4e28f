"""A job that is stopped and resumed gives a clean run's results, whatever its workers, and repeats no finished task."""

import contextlib
import logging
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.data.files.location import Location
from dshift.runtime.executor import open_executor
from dshift.runtime.tasks import own_side_file
from dshift.runtime.workers import ClusterOptions
from tests.helpers import ROOT, decisions, paused_in, planted

SEED = int(os.environ.get("DSHIFT_KILL_SEED", 0))
PREDICT_OPTIONS = {"review": {"review": 500}, "realign": {"review": 500, "realign": True, "probabilities": True}}


class StoppedError(Exception):
    pass


@contextlib.contextmanager
def progress(on_task):
    """Calls a function with the stage's name whenever a task ends."""
    log = logging.getLogger("dshift")
    level = log.level

    def watch(record):
        if getattr(record, "done", 0):
            on_task(record.stage)
        return True

    log.setLevel(logging.INFO)
    log.addFilter(watch)
    try:
        yield
    finally:
        log.removeFilter(watch)
        log.setLevel(level)


def stop_in(stage, job):
    def stop(current):
        if current.startswith(stage):
            raise StoppedError

    with progress(stop), pytest.raises(StoppedError):
        job()


@pytest.fixture
def on_threads(monkeypatch):
    """Runs a job on so many threads, as a machine with that many cores would."""

    def run(count, job, *arguments):
        monkeypatch.setattr("dask.system.CPU_COUNT", count)
        return job(*arguments)

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    planted(1500).to_parquet(folder / "source.parquet")
    planted(600, shifted=True).to_parquet(folder / "target.parquet")
    planted(50_000, seed=1).to_parquet(folder / "batch.parquet")  # one row group, which the workers divide
    dshift.select(folder / "source.parquet", "label", committee=1, out=folder / "run")
    return folder


@pytest.mark.parametrize("options", PREDICT_OPTIONS.values(), ids=PREDICT_OPTIONS)
def test_predict_resumes_on_other_workers(options, data, on_threads, tmp_path):
    model = dshift.load(data / "run")
    rng = random.Random(SEED)

    def predict(name):
        check = model.write_predictions(data / "batch.parquet", tmp_path / name, **options)["check"]
        return pd.read_parquet(tmp_path / name), check

    expected, expected_check = predict("clean.parquet")
    for stage in ("Labelling", "Filling the queue", "Revising", "Writing predictions"):
        before, after = rng.sample([1, 2, 3], 2)
        stop_in(stage, partial(on_threads, before, predict, f"{stage}.parquet"))
        found, check = on_threads(after, predict, f"{stage}.parquet")
        pd.testing.assert_frame_equal(found, expected)
        assert check == expected_check


def test_select_resumes_with_other_memory(data, tmp_path, monkeypatch):
    """With enough memory a large index is approximate. Here every index counts as large."""
    pytest.importorskip("faiss")
    monkeypatch.setattr("dshift.pipeline.selection.points.choose_engine", lambda *_: "faiss")

    def select(index_bytes, name):
        monkeypatch.setattr("dshift.pipeline.selection.plan.index_memory", lambda *_: index_bytes)
        given = {"target": data / "target.parquet", "candidates": ["columns:f0,f1", "columns:f3"]}
        model = dshift.select(data / "source.parquet", "label", out=tmp_path / name, **given)
        return decisions(model.result), model.predict_proba(data / "target.parquet").tolist()

    expected = {size: select(size, f"clean-{size}") for size in (20_000, 10**8)}
    assert expected[20_000] != expected[10**8]
    rng = random.Random(SEED)
    for stage in ("Racing", "Evaluating", "Indexing the source", "Saving"):
        before, after = rng.sample(list(expected), 2)
        stop_in(stage, partial(select, before, stage))
        assert select(after, stage) == expected[after]


def run_command(command, data, out, **cluster):
    """Runs a command, and returns what must not depend on how it was run."""
    source, target = data / "source.parquet", data / "target.parquet"
    if command == "select":
        model = dshift.select(source, "label", target=target, committee=2, out=out, **cluster)
        return decisions(model.result), model.predict_proba(target).tolist()
    if command == "rule":
        given = {"target": target, "rule": "contraction", "candidates": "subsets:1"}
        return decisions(dshift.select(source, "label", out=out, **given, **cluster).result)
    if command == "reweight":
        dshift.reweight(data / "batch.parquet", source, "label", out=out, **cluster)
        return pd.read_parquet(out / "weights.parquet").to_dict("list")
    model = dshift.load(data / "run")
    model.write_predictions(data / "batch.parquet", out / "p.parquet", **PREDICT_OPTIONS[command], **cluster)
    return pd.read_parquet(out / "p.parquet").to_dict("list")


STAGES = {
    "select": ["Sampling", "Embedding", "Evaluating", "Adapting"],
    "rule": ["Applying", "Embedding the source", "Adapting"],
    "reweight": ["Sampling", "Estimating", "Weighing", "Writing weights"],
    "review": ["Labelling", "Filling the queue", "Revising"],
    "realign": ["Sampling", "Realigning", "Filling the queue", "Revising"],
}


@pytest.mark.extended
@pytest.mark.parametrize("command", STAGES)
def test_a_job_that_changes_its_cluster_at_each_stage_gives_a_clean_runs_results(command, data, tmp_path):
    clusters = [{}, {"workers": 1}, {"workers": 3, "memory_limit": "1GiB"}]
    random.Random(SEED).shuffle(clusters)
    job = partial(run_command, command, data)
    for number, stage in enumerate(STAGES[command]):
        stop_in(stage, partial(job, tmp_path / "resumed", **clusters[number % 3]))
    assert job(tmp_path / "resumed", **clusters[len(STAGES[command]) % 3]) == job(tmp_path / "clean")


@pytest.mark.extended
def test_copies_of_a_job_on_different_workers_share_a_work_folder(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = tmp_path / "job.toml"
    job.write_text(f'[predict]\nrun = "{data}/run"\ninput = "{data}/batch.parquet"\nout = "p.parquet"\nreview = 500')
    first = paused_in(job, "Revising", "--workers", 1)
    second = paused_in(job, "Writing predictions", "--workers", 3)
    found = pd.read_parquet(tmp_path / "p.parquet")  # before the first copy can replace it
    for copy in (second, first):
        copy.resume()
        log = copy.communicate()[1]
        assert copy.returncode == 0, log
    expected = run_command("review", data, tmp_path / "clean")
    assert found.to_dict("list") == pd.read_parquet(tmp_path / "p.parquet").to_dict("list") == expected


def stop_each_command(data, out):
    for command, stages in STAGES.items():
        stop_in(stages[-1], partial(run_command, command, Path(data), Path(out, command)))


@pytest.mark.extended
def test_a_new_process_with_the_same_plan_finds_every_checkpoint(data, tmp_path):
    script = f"from {__name__} import stop_each_command; stop_each_command({str(data)!r}, {str(tmp_path)!r})"
    written = []
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": f"{ROOT}:{Path(__file__).parent}"}
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        written.append({file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.out")})
    first, second = written
    assert len(first) > 100 and first.items() <= second.items()
    tasks = [str(file).rpartition("-")[0] for file in second]
    assert len(set(tasks)) == len(tasks)  # no task has a second hash


def write_side_file(values):
    own_side_file(".txt").write(repr(values).encode())


def read_side_file(output):
    return output.side_file(".txt").read().decode()


def test_plans_that_share_a_folder_at_once_each_read_their_own_files(tmp_path):
    folder = Location.of(tmp_path)
    plans = [1, "1", 1.0, True, [1], (1,), [[1], 2], [1, [2]], {1: 2}, {2: 1}, {1}, np.ones(2), np.ones((1, 2)), None]

    def run(plan):
        with open_executor(ClusterOptions(in_process=True), 0) as executor:
            written = executor.submit_one("Writing", partial(write_side_file, plan), folder / "written")
            return executor.run_one("Reading", partial(read_side_file, written), folder / "read")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, plans * 2)) == list(map(repr, plans * 2))
    assert len(list(tmp_path.glob("written-*.out"))) == len(plans)
