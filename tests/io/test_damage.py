"""Damaged stores and full disks give an error that names the file, never a wrong answer."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import dshift
from dshift.errors import StorageError
from tests import helpers
from tests.helpers import blobs, decisions


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {"flipped": flip, "missing": os.unlink, "cut short": lambda path: os.truncate(path, path.stat().st_size // 2)}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_chunk_of_a_dataset_is_named_and_overwrite_repairs_it(damage, tmp_path):
    table, whole = blobs(300).assign(zeros=0.0), tmp_path / "whole.zarr"
    dshift.ingest(table, whole, label="label")
    chunks = [path.relative_to(whole) for path in whole.rglob("*") if path.is_file() and "c" in path.parts]
    assert len(chunks) == 7
    for i, chunk in enumerate(chunks):
        DAMAGE[damage](shutil.copytree(whole, store := tmp_path / f"{i}.zarr") / chunk)
        with pytest.raises(StorageError, match=re.escape(str(store / chunk))):
            dshift.select(store, "label", candidates="subsets:2", out=tmp_path / "run")
    dshift.ingest(table, store, label="label", overwrite=True)
    assert dshift.select(store, "label", candidates="subsets:2", out=tmp_path / "run").result["rows"]["source"] == 300


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["model.npz", "rows-*"])
def test_damage_to_any_file_of_a_model_is_named_and_overwrite_repairs_it(damage, pattern, tmp_path):
    table, given = blobs(300), {"candidates": "subsets:2", "out": tmp_path}
    expected = dshift.select(table, "label", **given).predict(table)
    DAMAGE[damage](file := next(tmp_path.rglob(pattern)))
    with pytest.raises(StorageError, match=re.escape(str(file))):
        dshift.load(tmp_path).predict(table)
    np.testing.assert_array_equal(dshift.select(table, "label", overwrite=True, **given).predict(table), expected)


@pytest.mark.extended
def test_a_full_disk_is_named_and_the_run_resumes(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    blobs(9000).to_parquet(source := tmp_path / "s.parquet")
    words = ("select", "--source", source, "--label", "label", "--candidates", "subsets:2", "--out")
    try:
        assert re.search(
            f"Cannot write {disk}/run/.*No space left", helpers.dshift(*words, disk / "run", status=1).stderr
        )
        assert not (disk / "run" / "result.json").exists()
        subprocess.run(["mount", "-o", "remount,size=50m", disk], check=True)
        for out in (disk / "run", tmp_path / "run"):
            helpers.dshift(*words, out)
        assert decisions(helpers.result_of(disk / "run")) == decisions(helpers.result_of(tmp_path / "run"))
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_later_format_is_refused(tmp_path):
    result = dshift.select(blobs(100), "label", candidates="subsets:4", out=tmp_path).result
    (tmp_path / "result.json").write_text(json.dumps(result | {"format": 2}))
    with pytest.raises(ValueError, match="Upgrade dshift"):
        dshift.load(tmp_path)


def test_a_damaged_checkpoint_is_named_and_recomputed(tmp_path, monkeypatch, caplog):
    table, given = blobs(300), {"candidates": "subsets:2"}
    with monkeypatch.context() as patched:
        patched.setattr("dshift.pipeline.selection.race.Race.run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dshift.select(table, "label", out=tmp_path / "run", **given)
    flip(sample := next(tmp_path.rglob("sample-*.out")))
    resumed, fresh = (dshift.select(table, "label", out=tmp_path / name, **given) for name in ("run", "fresh"))
    assert decisions(resumed.result) == decisions(fresh.result) and str(sample) in caplog.text


@pytest.mark.parametrize("damage", DAMAGE)
def test_overwrite_rebuilds_damaged_weights(damage, tmp_path):
    dshift.reweight(blobs(3000), blobs(300, seed=1, shift=0.3), "label", out=tmp_path)
    whole = (weights := tmp_path / "weights.parquet").read_bytes()
    DAMAGE[damage](weights)
    dshift.reweight(blobs(3000), blobs(300, seed=1, shift=0.3), "label", out=tmp_path, overwrite=True)
    assert weights.read_bytes() == whole
