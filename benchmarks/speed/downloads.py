"""What the default job downloads from S3, beside the bytes of the columns that it reads. It needs `weed` on PATH."""

import os
import subprocess
import tempfile
from pathlib import Path

import fsspec
import pyarrow.parquet as pq

from benchmarks.common import command
from benchmarks.faults.flaky_proxy import FlakyProxy
from benchmarks.faults.seaweed import environment, seaweedfs
from benchmarks.speed.large_jobs import write_rows

ROWS, COLUMNS, READ = 1_000_000, 32, 8


def bytes_of(file, names):
    footer = pq.read_metadata(file)
    chunks = (footer.row_group(i).column(j) for i in range(footer.num_row_groups) for j in range(footer.num_columns))
    return sum(chunk.total_compressed_size for chunk in chunks if chunk.path_in_schema in names)


def main(folder, port):
    os.environ.update(environment(port))
    (s3 := fsspec.filesystem("s3")).mkdir("bucket")
    for name, sites in (("source", range(6)), ("target", range(6, 8))):
        write_rows(folder / name, ROWS, COLUMNS, sites)
        s3.put_file(str(folder / name), f"bucket/{name}.parquet")
    needed = bytes_of(folder / "source", [*(f"f{i}" for i in range(READ)), "site", "label"])
    source, target, run = "s3://bucket/source.parquet", "s3://bucket/target.parquet", folder / "run"
    given = ["--source", source, "--target", target, "--label", "label", "--domain", "site", "--out", run]
    given += [word for i in range(READ, COLUMNS) for word in ("--ignore", f"f{i}")]
    for words in (["select", *given], ["predict", run, target, "--out", folder / "p.parquet"]):
        with FlakyProxy(port, 0) as proxy:
            env = os.environ | environment(proxy.server_port)
            subprocess.run(command(*words, "--workers", 2), env=env, check=True, capture_output=True)
            proxy.shutdown()
        print(words[0], {key: f"{size / needed:.2f}x" for key, size in proxy.downloaded.items() if size})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, seaweedfs(Path(scratch)) as port:
        main(Path(scratch), port)
