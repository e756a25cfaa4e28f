"""The default job between hosts: network namespaces that this test makes, which share only an object store."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import dshift
from tests.helpers import DSHIFT, absent, blobs, decisions, need

pytestmark = pytest.mark.extended
NETWORK = "10.77.0"  # exists only between the namespaces below
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummydummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://{NETWORK}.1:8333",
    "AWS_EC2_METADATA_DISABLED": "true",
}
TRANSFER = """
import socket, sys, time, s3fs
for _ in range(300):
    if socket.socket().connect_ex((sys.argv[1], 8333)) == 0:
        break
    time.sleep(0.2)
s3 = s3fs.S3FileSystem()
s3.makedirs("bucket", exist_ok=True)
getattr(s3, sys.argv[2])(sys.argv[3], sys.argv[4], recursive=True)
"""


@pytest.fixture
def hosts():
    """The first has the bridge, and no route to anywhere else."""
    need("ip", "nsenter", "weed")
    names = [f"dshift-{os.getpid()}-{i}" for i in range(3)]
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        (absent if os.geteuid() == 0 else pytest.skip)("the right to make network namespaces")
    steps = [
        f"-n {names[0]} {step}"
        for step in (
            "link set lo up",
            "link add hub type bridge",
            f"addr add {NETWORK}.1/24 dev hub",
            "link set hub up",
        )
    ]
    for i, name in enumerate(names[1:], 2):
        steps += [
            f"netns add {name}",
            f"-n {names[0]} link add to{i} type veth peer name eth0 netns {name}",
            f"-n {names[0]} link set to{i} master hub up",
        ]
        steps += [
            f"-n {name} {step}"
            for step in ("link set lo up", f"addr add {NETWORK}.{i}/24 dev eth0", "link set eth0 up")
        ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_workers_on_other_hosts_share_nothing_but_the_object_store(hosts, spawn, tmp_path):
    hub, *workers = hosts
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("AWS_")
    } | ENVIRONMENT

    def run(*argv):
        done = subprocess.run(
            [*hub, *map(str, argv)], env=environment, capture_output=True, text=True, timeout=200, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        return done

    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummydummy"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    store = (
        f"weed server -dir={tmp_path} -ip={NETWORK}.1 -ip.bind={NETWORK}.1 -master.telemetry=false "
        "-master.volumeSizeLimitMB=64"
    )
    spawn(*hub, *store.split(), "-volume.max=20", "-s3", "-s3.port.iceberg=0", "-s3.config=s3.json", env=environment)
    dask, address = [sys.executable, "-m", "dask"], f"tcp://{NETWORK}.1:8786"
    spawn(*hub, *dask, "scheduler", "--host", f"{NETWORK}.1", "--no-dashboard", env=environment)
    for i, host in enumerate(workers, 2):  # each has an empty disk in place of the driver's folder
        hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && cd "$0" && exec "$@"', tmp_path]
        spawn(
            *host,
            *hidden,
            *dask,
            "worker",
            address,
            "--host",
            f"{NETWORK}.{i}",
            "--nthreads",
            1,
            "--no-dashboard",
            "--no-nanny",
            env=environment,
        )

    (data := tmp_path / "data").mkdir()
    source, target = blobs(2000), blobs(9000, seed=1, shift=[5, -5, 0, 0])
    source.to_parquet(data / "source.parquet")
    target.to_csv(data / "target.csv", index=False)
    run(sys.executable, "-c", TRANSFER, f"{NETWORK}.1", "put", f"{data}/", "bucket/data/")
    (tmp_path / "job.toml").write_text("""
[select]
source = "s3://bucket/data/source.parquet"
target = "s3://bucket/data/target.csv"
label = "label"
out = "s3://bucket/out/run"
[predict]
input = "s3://bucket/data/target.csv"
out = "s3://bucket/out/p.parquet"
history = "s3://bucket/out/history"
""")
    assert "with 2 worker threads" in run(*DSHIFT, "run", "job.toml", "--scheduler", address, "--workers", 2).stderr
    run(sys.executable, "-c", TRANSFER, f"{NETWORK}.1", "get", "bucket/out/", f"{tmp_path}/out/")

    here = dshift.select(data / "source.parquet", "label", target=data / "target.csv", out=tmp_path / "here")
    assert decisions(dshift.load(tmp_path / "out" / "run").result) == decisions(here.result)
    assert (pd.read_parquet(tmp_path / "out" / "p.parquet").prediction == here.predict(target)).all()
    assert "1 ok" in (tmp_path / "out" / "history" / "report.html").read_text()
