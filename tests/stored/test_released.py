"""What earlier releases stored still opens, and gives the answers that it gave."""

import datetime
from pathlib import Path

import pandas as pd
import pytest

import dshift
from dshift.io.location import Location
from dshift.job_file import read_job

HERE = Path(__file__).parent


@pytest.mark.parametrize("expected", sorted(HERE.glob("v*/*.csv")), ids=lambda path: str(path.relative_to(HERE)))
def test_runs_models_and_datasets(expected):
    model = dshift.load(expected.with_suffix(""))
    found = model.predict_frame(expected.parent / "target.zarr")
    pd.testing.assert_frame_equal(found, pd.read_csv(expected), check_dtype=False, atol=1e-5)
    assert len(set(model.ask(5))) == 5


@pytest.mark.parametrize("file", sorted(HERE.glob("v*/job.toml")), ids=lambda path: path.parent.name)
def test_job_files(file):
    job = read_job(Location.of(file), datetime.date(2030, 1, 2))
    assert job.predict.out == "p/2030-01-02.csv" and job.cluster.slurm.cores == 2 and job.select.k == 5
