"""Seeded random histories of a nightly job on files and on Delta, against a plain model of the ledgers."""

import pyarrow as pa
import pytest

from tests.helpers import need_packages
from tests.updating.random_histories import JOB, ParquetFeed, run_random_history, select_first_model

EVENTS = {
    "labels early",
    "wrong date",
    "withheld",
    "backfilled",
    "rearranged",
    "revised",
    "relabelled by a newer model",
}


class DeltaFeed(ParquetFeed):
    job = JOB.format(input="lake/day={date}", labels="labels.csv")

    def put(self, date, rows):
        from deltalake import write_deltalake

        table = pa.Table.from_pandas(rows.drop(columns="label").assign(day=date), preserve_index=False)
        write_deltalake("lake", table[:50], mode="overwrite", predicate=f"day = '{date}'", partition_by=["day"])
        write_deltalake("lake", table[50:], mode="append")

    def rearrange(self, date, rows, rng):
        from deltalake import DeltaTable

        lake = DeltaTable("lake")
        lake.optimize.z_order(["b"])
        lake.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    select_first_model(tmp_path)


def test_every_label_counts_once_and_none_judges_a_model_that_had_learned_it():
    assert set(+run_random_history(ParquetFeed(), seed=1, nights=7)) == EVENTS


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(10, 16))
@pytest.mark.parametrize("feed", [ParquetFeed, DeltaFeed])
def test_more_histories_on_files_and_on_delta(feed, seed):
    need_packages("deltalake")
    assert len(+run_random_history(feed(), seed, nights=8)) >= 4
