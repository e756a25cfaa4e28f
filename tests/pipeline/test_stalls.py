"""Clusters that are late, empty, paused or losing workers, and storage that fails for a moment."""

import logging
import os
import subprocess
import sys
import threading

import dask
import pytest
from distributed import LocalCluster

from dshift.data.files import location
from dshift.data.files.location import Location
from dshift.errors import ClusterError, DamagedError, StorageError
from dshift.runtime import cluster
from dshift.runtime.executor import open_executor
from dshift.runtime.workers import ClusterOptions
from tests.helpers import ROOT, blobs, dshift, free_port, until

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
    "protocol": "tcp://",
}


@pytest.fixture
def warnings_logged(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("dshift"), "warning", lambda text, *values: said.append(text % values))
    return lambda: " ".join(said)


def test_an_adaptive_cluster_scales_up_from_zero():
    with LocalCluster(n_workers=0, processes=False, **LOOPBACK) as own:
        own.adapt(minimum=0, maximum=2, interval="100ms")
        with open_executor(ClusterOptions(scheduler=own.scheduler_address, workers=2, timeout=30), 0) as executor:
            assert executor.run_one("Adding", int) == 0 and executor.backend.slots == 2


def test_a_scheduler_that_starts_late_is_waited_for(monkeypatch, warnings_logged):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    port, started = free_port(), []
    late = threading.Timer(
        1.5, lambda: started.append(LocalCluster(n_workers=1, processes=False, scheduler_port=port, **LOOPBACK))
    )
    late.start()
    try:
        with open_executor(ClusterOptions(scheduler=f"127.0.0.1:{port}"), 0) as executor:
            assert executor.run_one("Adding", int) == 0
    finally:
        late.join()
        started[0].close()
    assert "Waiting up to" in warnings_logged()


@pytest.mark.extended
def test_a_paused_worker_is_reported_and_ends_the_job(warnings_logged):
    tight = {"distributed.worker.memory.pause": 0.001, "distributed.worker.memory.spill": False}
    with (
        dask.config.set(tight),
        LocalCluster(n_workers=1, memory_limit="4GiB", **LOOPBACK) as own,
        open_executor(ClusterOptions(scheduler=own.scheduler_address, timeout=3), 0) as executor,
        pytest.raises(ClusterError, match=r"paused 1 of 1 workers.*--memory-limit"),
    ):
        until(lambda: all(worker.status.name == "paused" for worker in own.scheduler.workers.values()))
        executor.run_one("Adding", int)
    assert "has paused the worker" in warnings_logged()


@pytest.mark.extended
def test_a_restarted_worker_is_reported(tmp_path, warnings_logged):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return "done"

    with open_executor(ClusterOptions(workers=1), 0) as executor:
        assert executor.run_one("Dying", die_once) == "done"
    assert "died or was restarted" in warnings_logged()


def test_a_task_is_retried_only_after_a_transient_failure(monkeypatch):
    monkeypatch.setattr(location, "RETRY_PAUSES", (0, 0))

    def failing(*errors):
        waiting = list(errors)

        def task():
            if waiting:
                raise waiting.pop()
            return "done"

        return task

    with open_executor(ClusterOptions(in_process=True), 0) as executor:
        assert executor.run_one("Reading", failing(StorageError("503"), StorageError("503"))) == "done"
        for errors in ([StorageError("503")] * 3, [DamagedError("corrupt")]):
            with pytest.raises(StorageError):
                executor.run_one("Reading", failing(*errors))


def test_urls_lose_their_secrets_and_nothing_else():
    azure = "abfss://container@account.example/rows.parquet"
    assert str(Location.of(azure)) == azure
    assert all(Location(f"{kind}://b/k").storage_options for kind in ("s3", "gcs", "az", "abfss"))


def test_the_command_leaves_the_logs_of_other_workers_alone():
    script = "import os; from dshift.cli.logs import start_log; start_log('text'); print(list(os.environ))"
    assert (
        "DASK_LOGGING"
        not in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.extended
def test_predict_works_from_a_read_only_install_with_a_read_only_home(tmp_path):
    if subprocess.run("unshare -m true", shell=True, capture_output=True).returncode:
        pytest.skip("mounting takes root")
    blobs(60).to_csv(tmp_path / "rows.csv", index=False)
    dshift(
        "select",
        "--source",
        "rows.csv",
        "--label",
        "label",
        "--candidates",
        "columns:a,b",
        "--out",
        "run",
        cwd=tmp_path,
    )
    locked = 'mount --bind -o ro "$0" "$0" && HOME="$0" exec "$@"'
    argv = ["unshare", "-m", "sh", "-c", locked, ROOT / "dshift", sys.executable, "-m", "dshift"]
    env = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    done = subprocess.run(
        [*argv, "predict", "run", "rows.csv", "--out", "p.csv"], cwd=tmp_path, env=env, capture_output=True
    )
    assert done.returncode == 0 and (tmp_path / "p.csv").exists(), done.stderr
