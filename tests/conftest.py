import contextlib
import os
import subprocess

import pandas as pd
import psutil
import pytest

from tests.helpers import decisions, dshift, planted, result_of, write_job

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # no test reports to anyone


@pytest.fixture(autouse=True)
def _no_cluster_from_outside(monkeypatch):
    monkeypatch.delenv("DASK_SCHEDULER_ADDRESS", raising=False)


@pytest.fixture
def spawn(tmp_path):
    """Starts a server; it and its children end with the test."""
    started = []

    def start(*argv, **options):
        with open(tmp_path / f"server{len(started)}.log", "w") as log:
            started.append(
                psutil.Popen(list(map(str, argv)), stdout=log, stderr=subprocess.STDOUT, cwd=tmp_path, **options)
            )
        return started[-1]

    yield start
    for process in reversed(started):
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@pytest.fixture(scope="session")
def job_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    planted(20_000).to_parquet(folder / "source.parquet")
    planted(30_000, shifted=True).to_parquet(folder / "target.parquet")
    return folder


@pytest.fixture(scope="session")
def assert_undisturbed(job_data, tmp_path_factory):
    """Checks a folder against the same job, run once in one process."""
    folder = tmp_path_factory.mktemp("undisturbed")
    dshift("run", write_job(folder / "job.toml", job_data, folder))
    truth = pd.read_parquet(job_data / "target.parquet").label
    assert (pd.read_parquet(folder / "predictions.parquet").prediction == truth).mean() > 0.9

    def check(out):
        assert decisions(result_of(out / "run")) == decisions(result_of(folder / "run"))
        pd.testing.assert_frame_equal(*(pd.read_parquet(where / "predictions.parquet") for where in (out, folder)))

    return check
