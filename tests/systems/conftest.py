import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.helpers import free_port, need, need_packages
from tests.systems.rows import PASSWORD


@pytest.fixture(autouse=True, scope="session")
def _extras():
    need_packages("deltalake", "pyiceberg", "duckdb", "adbc_driver_postgresql", "mlflow")


@contextlib.contextmanager
def postgresql_server():
    """Yields its URL. It refuses to run as root."""
    need("initdb", "pg_ctl")
    port, user = free_port(), {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, "nobody")

        def run(*argv):
            subprocess.run(argv, check=True, cwd=folder, stdout=subprocess.DEVNULL, **user)

        run("initdb", "-D", "data", "-U", "ann", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        settings = f"-p {port} -h 127.0.0.1 -k '' -F -c TimeZone=Asia/Tokyo"
        run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", settings)
        try:
            yield f"postgresql://ann:{quote(PASSWORD, '')}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


@pytest.fixture(scope="session")
def postgresql():
    with postgresql_server() as url:
        yield url


@pytest.fixture(scope="session")
def catalog(tmp_path_factory):
    from pyiceberg import catalog
    from pyiceberg.utils.config import Config

    folder = tmp_path_factory.mktemp("iceberg")
    (folder / ".pyiceberg.yaml").write_text(
        f"catalog:\n  lake:\n    uri: sqlite:///{folder}/catalog.db\n    warehouse: file://{folder}\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYICEBERG_HOME", str(folder))
        patch.setattr(catalog, "_ENV_CONFIG", Config())  # it reads its settings on import
        opened = catalog.load_catalog("lake")
        opened.create_namespace("shop")
        yield opened
