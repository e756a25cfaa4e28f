"""A SeaweedFS server on loopback, as S3."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import time

PORTS = itertools.count(21_000 + os.getpid() % 80 * 100)
KEYS = {"accessKey": "dummy", "secretKey": "dummydummy"}


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_port():
    return next(port for port in PORTS if not listening(port))


def environment(port):
    """What a client needs to reach S3 at this port, and nothing else."""
    return {
        "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def seaweedfs(folder, free_port=_free_port):
    """Yields the port of its S3 service. The key `unlisted` may read and write, but not list."""
    identities = [
        {"name": "test", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "unlisted", "credentials": [KEYS | {"accessKey": "unlisted"}], "actions": ["Read", "Write"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    argv = [
        *f"weed server -dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false".split(),
        *["-master.volumeSizeLimitMB=256", "-volume.max=60", "-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"],
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with open(folder / "weed.log", "w") as log, subprocess.Popen(argv, stdout=log, stderr=log, cwd=folder) as server:
        try:
            deadline = time.monotonic() + 90
            while not listening(ports["s3.port"]):
                if time.monotonic() > deadline or server.poll() is not None:
                    raise RuntimeError(f"SeaweedFS did not start: see {log.name}")
                time.sleep(0.1)
            yield ports["s3.port"]
        finally:
            server.kill()
