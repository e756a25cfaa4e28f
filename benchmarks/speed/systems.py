"""`predict` on a Delta table as a ratio to the same Parquet files, and the peak memory of reading PostgreSQL.

python -m benchmarks.speed.systems [--rows 10000000]   # needs the delta and sql extras, and initdb on the path
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

import dshift
from benchmarks.common import command, seconds_of
from tests.systems.conftest import postgresql_server
from tests.systems.rows import in_postgresql

PIECE = 10**6
READ = """
import sys, time
from dshift.files.location import Location
from dshift.tables.inputs import open_table
start = time.perf_counter()
rows = open_table(sys.argv[1], "input").stage(Location.of(sys.argv[2])).rows
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) // 1024
print(f"PostgreSQL: {rows:,} rows in {time.perf_counter() - start:.0f} s, at a peak of {peak} MiB")
"""


def made_up(rows, seed):
    rng = np.random.default_rng(seed)
    columns = {f"x{i}": rng.normal(size=rows) for i in range(8)} | {"kind": rng.choice(list("abcde"), rows)}
    return pa.table(columns | {"id": seed * PIECE + np.arange(rows), "label": columns["x0"] * columns["x1"] > 0})


def delta_beside_parquet(rows, folder):
    dshift.select(made_up(5000, 0), "label", out=folder / "run")
    for seed in range(rows // PIECE):
        write_deltalake(folder / "delta", made_up(PIECE, seed), mode="append")
    (folder / "parquet").mkdir()
    for file in map(Path, DeltaTable(folder / "delta").file_uris()):
        os.link(file, folder / "parquet" / file.name)
    seconds = {"parquet": [], "delta": []}
    for name in [*seconds] * 2:
        seconds[name].append(
            seconds_of(command("predict", folder / "run", folder / name, "--out", folder / "p.parquet"))
        )
    delta, parquet = min(seconds["delta"]), min(seconds["parquet"])
    print(f"Delta: {delta:.1f} s, {delta / parquet:.2f} times Parquet's {parquet:.1f} s")


def postgresql_memory(rows, folder):
    numbers = ", ".join(f"random() AS x{i}" for i in range(6))
    others = (
        "i AS id, (random() * 99)::numeric(8, 2) AS price, md5(i::text) AS note, now() - i * interval '1 s' AS placed"
    )
    with postgresql_server() as url:
        in_postgresql(url, f"CREATE UNLOGGED TABLE big AS SELECT {numbers}, {others} FROM generate_series(1, {rows}) i")
        subprocess.run([sys.executable, "-c", READ, f"{url}#big", folder / "copy"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10**7)
    count = parser.parse_args().rows
    for measure in (delta_beside_parquet, postgresql_memory):
        with tempfile.TemporaryDirectory() as scratch:
            measure(count, Path(scratch))
