"""Awkward secrets, in each kind of address and given to each command, reach no output, log or stored file."""

import base64
import http.server
import json
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem

import dshift as api
from benchmarks.faults.seaweed import environment, seaweedfs
from dshift.data.files import location
from dshift.errors import DshiftError
from tests.helpers import blobs, dshift, free_port, listening, need, need_packages, until
from tests.leaks import Secrets, stored_files, unpacked
from tests.systems.conftest import postgresql_server
from tests.systems.rows import in_postgresql

QUICK = ["--label", "label", "--ignore", "id", "--candidates", "columns:a,b,c", "--k", 3]


class Site(http.server.SimpleHTTPRequestHandler):
    """Serves a file to a request that has a secret which the server has issued, as a signature or as a password."""

    def send_head(self):
        path, _, query = self.path.partition("?")
        password = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode("latin-1")
        if path == "/moved.csv":
            self.send_response(302)
            self.send_header("Location", f"/a.csv?sig={self.server.secrets.word()}")
            return self.end_headers()
        if {unquote_plus(query), password}.isdisjoint(self.server.issued):
            return self.send_error(403)
        return self.send_error(500) if path == "/broken.csv" else super().send_head()

    def log_message(self, *_):
        pass


class Vault(LocalFileSystem):
    """The local disk behind a password, as an FTP server is. Like many a library, it quotes a URL that it refuses."""

    protocol = "vault"
    password = None

    @classmethod
    def _get_kwargs_from_urls(cls, url):
        if not url.startswith(f"vault://ann:{cls.password}@host/"):
            raise ValueError(f"Cannot log in to {url!r}, or to {quote(url)}")
        return {"auto_mkdir": True}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).rpartition("@host")[2])


class Trial:
    """One seed's secrets, a web server that asks for them, and a way to run commands that watches for them."""

    def __init__(self, folder, seed, server):
        self.folder = folder
        self.secrets = server.secrets = Secrets(np.random.default_rng(seed))
        self.issued = server.issued = set()
        self.host = f"127.0.0.1:{server.server_port}"

    def signed(self, name, valid=True):
        query = f"expires=1&sig={self.secrets.new(without='#')}"
        if valid:
            self.issued.add(unquote_plus(query))
        return f"http://{self.host}/{name}?{query}"

    def with_password(self, name, valid=True):
        password = self.secrets.new(without="@" if valid else "")  # an @ before a slash has to be percent-encoded
        if valid:
            self.issued.add(f"ann:{unquote(password)}")
        return f"http://ann:{password}@{self.host}/{name}"

    def url(self, name):
        return self.secrets.rng.choice([self.signed, self.with_password])(name)

    def unusable_addresses(self):
        new = self.secrets.new
        return [
            self.signed("new orders.csv", valid=False),
            self.with_password("new orders.csv", valid=False),
            self.url("it's absent.csv"),
            self.url("broken.csv"),
            f"http://{self.host}/moved.csv",
            f"http://ann:12/{new()}@{self.host}/a.csv",
            f"delta:{self.url('a table')}",
            f"iceberg:{self.url('a catalog')}",
            f"simplecache::{self.signed('new orders.csv', valid=False)}",
            f"vault://ann:{new()}@host/a.csv",
            f"mysql://ann:{new()}@{self.host}/shop#orders",
            f"postgresql://ann:{new()}@{self.host}/shop",
            f"sqlite:///shop.db?password={new()}#orders",
            f"host=127.0.0.1 password={new()} dbname=shop#orders",
            f"{self.host}/a.csv?sig={new()}",
            str(Path(self.url("a.csv"))),
        ]

    def run(self, *words, fails=False, env=None):
        logging = [] if words[0] not in LOGGING else ["--log-format", self.secrets.rng.choice(["text", "json"])]
        done = dshift(*words, *logging, status=(1, 2) if fails else 0, cwd=self.folder, env=env)
        assert not self.secrets.found_in(done.stdout + done.stderr), (words, done.stdout + done.stderr)
        return done

    def job(self, **sections):
        """Write a job file where nothing is searched for, with each section's keys."""
        lines = []
        for name, keys in sections.items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        file = self.folder.parent / "job.toml"
        file.write_text("\n".join(lines))
        return file

    def assert_nothing_stored(self):
        files = stored_files(self.folder)
        assert files and not [file for file, content in files.items() if self.secrets.found_in(content)]


LOGGING = ("ingest", "select", "predict", "check", "score", "update", "compare", "rollback", "ask", "reweight", "run")


def rows(count, seed):
    return blobs(count, seed).assign(id=1000 * seed + np.arange(count))


@pytest.fixture(params=[0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in (1, 2, 3))])
def trial(request, tmp_path, monkeypatch):
    monkeypatch.setattr(location, "RETRY_PAUSES", (0,))
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "vault", Vault)
    (served := tmp_path / "served").mkdir()
    (tmp_path / "out").mkdir()
    rows(150, 0).to_csv(served / "old orders.csv", index=False)
    rows(150, 1).to_csv(served / "new orders.csv", index=False)
    (served / "the costs.csv").write_text("true,0,1,2\n0,0,1,1\n1,1,0,1\n2,5,5,0\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *a: Site(*a, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Trial(tmp_path / "out", request.param, server)
        server.shutdown()


def run_every_command(trial, source, batch, out=str, cluster=()):
    """Make each command succeed. `source` and `batch` give an address of those tables, and `out` one of an output."""
    run = out("run")
    records = ["--history", out("history"), "--metrics", out("gauges.prom")]
    costs = ["--decide", f"costs:{trial.url('the costs.csv')}"]
    trial.run("ingest", source(), out("rows.zarr"), *cluster)
    trial.run("select", "--source", source(), "--target", batch(), "--out", run, *QUICK, *costs, *cluster)
    trial.run("select", "--source", source(), "--out", out("other"), *QUICK, "--json")
    trial.run("predict", run, batch(), "--out", out("predictions.parquet"), "--keep", "id", *records, *costs, *cluster)
    trial.run("check", run, batch(), *records, "--json")
    trial.run("score", out("predictions.parquet"), batch(), "--key", "id", *records)
    trial.run("compare", run, out("other"), batch())
    trial.run("reweight", "--source", source(), "--target", batch(), "--label", "label", "--out", out("weights"))
    trial.run("update", out("other"), batch(), "--source", source(), "--json", *cluster)
    trial.run("status", run)
    trial.run("bounds", "--run", run)
    predict = {"run": run, "input": batch(), "out": "job.csv", "history": out("nights"), "keep": "id"}
    trial.run("run", trial.job(predict=predict, score={"labels": batch(), "key": "id"}), *cluster)
    trial.assert_nothing_stored()


def test_commands_that_read_from_the_web_keep_its_secrets(trial):
    run_every_command(trial, lambda: trial.url("old orders.csv"), lambda: trial.url("new orders.csv"))
    again = ["--source", trial.url("old orders.csv"), "--target", trial.url("new orders.csv"), "--out", "run", *QUICK]
    assert "finished already" in trial.run("select", *again, "--decide", f"costs:{trial.url('the costs.csv')}").stderr


def test_commands_that_write_behind_a_password_keep_it(trial, monkeypatch):
    monkeypatch.setattr(Vault, "password", trial.secrets.new(without="/?#@[]::"))
    vault = f"vault://ann:{Vault.password}@host{trial.folder}"
    served = f"{vault}/../served"
    run_every_command(
        trial, lambda: f"{served}/old orders.csv", lambda: f"{served}/new orders.csv", lambda name: f"{vault}/{name}"
    )
    model = api.load(f"{vault}/run", cache=f"{vault}/cache")
    assert not trial.secrets.found_in(unpacked(pickle.dumps(model)))


def test_commands_that_fail_keep_the_secrets_of_any_address(trial):
    api.select(rows(150, 0), "label", target=rows(9, 1), candidates="columns:a,b", k=3, out=trial.folder / "run")
    rows(9, 1).to_csv(trial.folder / "rows.csv")
    records = ["--history", "history", "--metrics", "gauges.prom"]
    for address in trial.unusable_addresses():
        for words in (
            ["ingest", address, "rows.zarr"],
            ["select", "--source", address, "--out", "other", *QUICK],
            ["select", "--source", "rows.csv", "--out", "other", *QUICK, "--decide", f"costs:{address}"],
            ["predict", "run", address, "--out", "predictions.csv", *records],
            ["predict", "run", "rows.csv", "--out", address],
            ["check", "run", address, *records, "--json"],
            ["score", address, "rows.csv", "--key", "id"],
            ["update", "run", address],
            ["compare", "run", address, "rows.csv"],
            ["reweight", "--source", address, "--target", address, "--label", "label", "--out", "weights"],
            ["ask", address, "--rows", 3, "--out", "sheet.csv"],
            ["rollback", address],
            ["bounds", "--run", address],
            ["run", address],
            ["run", trial.job(predict={"run": "run", "input": address, "out": "job.csv", "metrics": "job.prom"})],
            # These are misuses of the command, which quote an argument.
            [address],
            ["check", "run", "rows.csv", address],
            ["check", "run", "rows.csv", f"--workers={address}"],
        ):
            trial.run(*words, fails=True)
        trial.run("run", trial.job(predict={"run": "run", "input": [address]}), fails=True)
    for scheme in ("tcp://", ""):
        scheduler = f"{scheme}ann:{trial.secrets.new()}@{trial.host}"
        refusal = trial.run("ingest", "rows.csv", "rows.zarr", "--scheduler", scheduler, fails=True)
        assert "takes no password" in refusal.stderr
    trial.assert_nothing_stored()


def test_no_error_in_python_has_a_secret_in_its_chain(trial, caplog):
    for address in trial.unusable_addresses():
        for labels in ("label", [0, 1]):
            with pytest.raises(DshiftError) as raised:
                api.select(address, labels, out=trial.folder / "run")
            error = raised.value
            while error:  # a worker sends on the whole chain, and not only what a traceback shows
                said = "".join(traceback.format_exception(error)) + repr(error)
                assert not trial.secrets.found_in(said), said
                error = error.__cause__ or error.__context__
    assert "Trying again" in caplog.text and not trial.secrets.found_in(caplog.text)


@pytest.mark.extended
@pytest.mark.parametrize("trial", [0], indirect=True)
def test_workers_read_with_secrets_and_keep_them_out_of_their_logs(trial, spawn, tmp_path):
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    port = free_port()
    spawn(sys.executable, "-m", "dask", "scheduler", "--port", port, *quiet)
    until(lambda: listening(port))
    spawn(sys.executable, "-m", "dask", "worker", f"127.0.0.1:{port}", "--no-nanny", *quiet)
    cluster = ["--scheduler", f"127.0.0.1:{port}"]
    run_every_command(trial, lambda: trial.url("old orders.csv"), lambda: trial.url("new orders.csv"), cluster=cluster)

    def expire_once_staging_starts(record):
        if hasattr(record, "stage"):
            trial.issued.clear()
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api.api.log, "filters", [expire_once_staging_starts])
        trial.run("ingest", trial.signed("new orders.csv"), "expired.zarr", *cluster, fails=True)
    logs = "".join(file.read_text() for file in tmp_path.glob("server*.log"))
    assert "new orders.csv" in logs and not trial.secrets.found_in(logs)
    trial.assert_nothing_stored()


@pytest.mark.extended
def test_commands_keep_the_password_of_postgresql(trial):
    need_packages("adbc_driver_postgresql")
    with postgresql_server() as url:
        server = url.rpartition("@")[2]
        password = trial.secrets.new()
        literal = unquote(password).replace("'", "''")
        tables = {"old": pa.table(rows(150, 0)), "new": pa.table(rows(150, 1))}
        in_postgresql(url, f"ALTER USER ann PASSWORD '{literal}'", **tables)
        in_userinfo = f"postgresql://ann:{password}@{server}"
        in_query = f"postgresql://ann@{server}?password={password}&sslmode=disable"
        run_every_command(trial, lambda: f"{in_userinfo}#old", lambda: f"{in_query}#new")
        trial.run("ask", "run", "--rows", 3, "--out", "sheet.csv")
        for address in (
            f"{in_userinfo}#absent",
            f"{in_userinfo}x#new",
            f"postgresql://ann:{trial.secrets.new()}@{server}#new",
            f"postgresql://ann@{server}?password={trial.secrets.new()}#new",
            f"postgresql://ann@{server}?password={trial.secrets.word()}#{trial.secrets.word()}",
            f"postgresql://ann@{server}?token={trial.secrets.new()}#new",
            f"postgresql://ann:{password}@[::1/postgres#new",
        ):
            trial.run("check", "run", address, "--metrics", "gauges.prom", fails=True)
    trial.run("check", "run", f"{in_userinfo}#new", fails=True)
    trial.assert_nothing_stored()


@pytest.mark.extended
@pytest.mark.parametrize("trial", [0], indirect=True)
def test_commands_keep_the_keys_and_signatures_of_s3(trial, tmp_path):
    need("weed")
    (tmp_path / "s3").mkdir()
    with seaweedfs(tmp_path / "s3", free_port) as port:
        keys = environment(port)
        s3 = fsspec.filesystem(
            "s3",
            key=keys["AWS_ACCESS_KEY_ID"],
            secret=keys["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=keys["AWS_ENDPOINT_URL"],
            config_kwargs={"signature_version": "s3v4", "region_name": keys["AWS_DEFAULT_REGION"]},
        )
        s3.mkdir("shop")
        s3.pipe_file("shop/new orders.parquet", rows(150, 1).to_parquet())
        presigned = s3.sign("shop/new orders.parquet").replace("%20", " ")
        trial.secrets.words.append(presigned.rpartition("Signature=")[2][:16])
        trial.run("select", "--source", presigned, "--out", "run", *QUICK)
        trial.run("predict", "run", presigned, "--out", "predictions.csv", "--history", "history")
        trial.run("check", "run", presigned + "0", fails=True)
        with_keys = f"s3://key:{trial.secrets.new()}@shop/new orders.parquet"
        trial.run("check", "run", with_keys, fails=True, env=os.environ | keys)
    trial.assert_nothing_stored()
