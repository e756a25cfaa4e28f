"""A seeded random history of a nightly job on PostgreSQL, whose UPDATE moves rows, against a plain ledger."""

import pyarrow as pa
import pytest

from tests.systems.rows import in_postgresql
from tests.updating.random_histories import JOB, run_random_history, select_first_model

pytestmark = pytest.mark.extended


class PostgresqlFeed:
    def __init__(self, url):
        self.url = url
        self.job = JOB.format(input=f"{url}#nights/day={{date}}", labels=f"{url}#late")
        in_postgresql(
            url,
            "DROP TABLE IF EXISTS nights",
            "CREATE TABLE nights (a float8, b float8, id text, day date, label text)",
        )

    def put(self, date, rows):
        in_postgresql(
            self.url,
            f"DELETE FROM nights WHERE day = '{date}'",
            f"INSERT INTO nights SELECT a, b, id, '{date}', NULL FROM incoming",
            incoming=pa.Table.from_pandas(rows, preserve_index=False),
        )

    def rearrange(self, date, rows, rng):
        filling_in = f"UPDATE nights SET label = 'yes' WHERE day = '{date}' AND b > {rng.normal()}"
        in_postgresql(self.url, filling_in, "VACUUM FULL nights")

    def deliver(self, labels):
        columns = {name: pa.array(labels[name].tolist(), pa.string()) for name in labels}
        in_postgresql(self.url, late=pa.table(columns))


@pytest.mark.parametrize("seed", [1, 4])
def test_every_label_counts_once_on_postgresql(seed, postgresql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    select_first_model(tmp_path)
    done = run_random_history(PostgresqlFeed(postgresql), seed, nights=7)
    assert done["rearranged"] and done["revised"] and done["backfilled"]
