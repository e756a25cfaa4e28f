"""Nothing that a user stored, and no finished task, is lost to a passing fault."""

import errno
import logging
import os

import pytest
from fsspec.implementations.local import LocalFileSystem

import dshift
from dshift.errors import InputError, StorageError
from tests.helpers import blobs

QUICK = {"candidates": "subsets:2"}


@pytest.fixture
def at_stage(caplog):
    """Runs a function once, when a stage starts."""
    caplog.set_level(logging.INFO, "dshift")
    waiting = {}

    def watch(record):
        for stage in [stage for stage in waiting if getattr(record, "stage", "").startswith(stage)]:
            waiting.pop(stage)()
        return True

    logging.getLogger("dshift").addFilter(watch)
    yield waiting.__setitem__
    logging.getLogger("dshift").removeFilter(watch)
    assert not waiting


def unavailable(*_, **__):
    raise OSError(errno.EBUSY, "Service Unavailable")


@pytest.mark.extended
def test_a_transient_failure_to_read_a_checkpoint_keeps_them_all(at_stage, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(StorageError, match="Service Unavailable"):
        at_stage("Racing", lambda: patched.setattr(LocalFileSystem, "cat_file", unavailable))
        dshift.select(blobs(300), "label", out=tmp_path, **QUICK)
    assert list(tmp_path.glob("work/*/sample-*.out")) and list(tmp_path.glob("work/*/profile/*.out"))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_transient_failure_to_read_an_input_is_a_storage_error(form, tmp_path, monkeypatch):
    getattr(blobs(300), f"to_{form}")(source := tmp_path / f"s.{form}")
    monkeypatch.setattr(LocalFileSystem, "_open", unavailable)
    with pytest.raises(StorageError, match="Service Unavailable"):
        dshift.select(source, "label", out=tmp_path / "run", **QUICK)


def test_a_worker_that_lacks_the_users_module_costs_no_work(at_stage, tmp_path, monkeypatch):
    at_stage("Racing", lambda: monkeypatch.delattr("numpy.cbrt"))
    with pytest.raises(InputError, match="Cannot load"):
        dshift.select(blobs(300), "label", candidates="python:numpy:cbrt", out=tmp_path)
    assert list(tmp_path.glob("work/*/sample-*.out"))


@pytest.mark.parametrize("command", ["select", "predict", "ingest"])
def test_an_input_that_is_replaced_meanwhile_commits_nothing(command, at_stage, tmp_path):
    blobs(300).to_parquet(table := tmp_path / "s.parquet")
    blobs(300, seed=1).to_parquet(tmp_path / "next.parquet")
    model, out = dshift.select(blobs(300), "label", out=tmp_path / "model", **QUICK), tmp_path / "out.zarr"
    stage, call = {
        "select": ("Racing", lambda: dshift.select(table, "label", out=out, **QUICK)),
        "predict": ("Labelling", lambda: model.write_predictions(table, out)),
        "ingest": ("Writing chunks", lambda: dshift.ingest(table, out)),
    }[command]
    at_stage(stage, lambda: os.replace(tmp_path / "next.parquet", table))
    with pytest.raises(StorageError, match=r"s\.parquet changed"):
        call()
    assert not out.exists()


def test_a_ds_store_file_in_the_input_folder_does_not_invalidate_a_run(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    blobs(300).to_parquet(folder / "0.parquet")
    first = dshift.select(folder, "label", out=tmp_path / "run", **QUICK).result
    (folder / ".DS_Store").write_bytes(b"x")
    assert dshift.select(folder, "label", out=tmp_path / "run", **QUICK).result == first


def test_overwrite_repairs_a_truncated_result_and_clears_a_killed_jobs_temp_files(tmp_path):
    dshift.select(blobs(300), "label", out=tmp_path, **QUICK)
    os.truncate(tmp_path / "result.json", 100)
    (tmp_path / f".result.json.{'0' * 32}.tmp").touch()
    (tmp_path / ".notes.tmp").touch()
    with pytest.raises(StorageError, match="corrupt"):
        dshift.select(blobs(300), "label", out=tmp_path, **QUICK)
    assert dshift.select(blobs(300), "label", out=tmp_path, overwrite=True, **QUICK).result["verdict"]
    assert [path.name for path in tmp_path.glob(".*")] == [".notes.tmp"]
