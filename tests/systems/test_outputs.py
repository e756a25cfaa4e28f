"""Predictions in Delta, gauges for Prometheus, and models for MLflow, each judged by that system's own tools."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dshift
from tests.helpers import DSHIFT, ROOT, free_port, listening, need, until
from tests.helpers import dshift as command
from tests.systems.rows import in_postgresql, orders, predictions_in

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dshift.select(orders(800), "outcome", committee=2, ignore="day", out=(folder := tmp_path_factory.mktemp("run")))
    return folder


def gauges(file):
    need("promtool")
    subprocess.run(["promtool", "check", "metrics"], input=file.read_bytes(), check=True)
    lines = (line.rpartition(" ") for line in file.read_text().splitlines() if not line.startswith("#"))
    return {key.removeprefix("dshift_").replace(f'name="{file.stem}"', ""): float(value) for key, _, value in lines}


def test_a_rerun_replaces_its_own_rows_in_one_commit(run, tmp_path):
    from deltalake import DeltaTable

    model, out = dshift.load(run), tmp_path / "out"

    def write(name, rows, date, **options):
        pq.write_table(rows, tmp_path / name)
        model.write_predictions(tmp_path / name, f"delta:{out}", date=date, keep=["id", "placed"], **options)

    write("a.parquet", orders(200, 1), "2030-01-01")
    write("b.parquet", orders(150, 2), "2030-01-01", probabilities=True, review=20)
    write("a.parquet", orders(100, 3), "2030-01-02")
    write("a.parquet", mended := orders(120, 4), "2030-01-01")
    rows = predictions_in(out)
    assert (rows.id // 10**6).value_counts().to_dict() == {2: 150, 4: 120, 3: 100} and DeltaTable(out).version() == 3
    assert set(rows.dshift_model) == {model.result["fingerprint"]}
    DeltaTable(out).optimize.z_order(["confidence"])
    model.write_predictions(tmp_path / "a.parquet", tmp_path / "p.parquet", keep=["id", "placed"])
    labels = mended.select(["id", "outcome"])
    expected = dshift.score(tmp_path / "p.parquet", labels, key="id", by="region")
    assert dshift.score(f"delta:{out}", labels, key="id", by="region") == expected
    assert dshift.score(out, pa.concat_tables([mended, orders(100, 3)]), key="id")["matched"] == 220
    with pytest.raises(ValueError, match="'id' is string here"):
        write("c.parquet", mended.set_column(0, "id", mended["id"].cast(pa.string())), "2030-01-03")


def test_jobs_that_commit_at_once_leave_each_row_once(run, tmp_path):
    pq.write_table(orders(50, 1), tmp_path / "a.parquet")
    words = [*DSHIFT, "predict", run, "a.parquet", "--keep", "id", "--out", "delta:out", "--date"]
    with ThreadPoolExecutor(3) as pool:
        done = list(pool.map(lambda day: subprocess.run([*words, f"2030-01-0{day}"], cwd=tmp_path).returncode, "112"))
    assert done[2] == 0 and 0 in done[:2] and predictions_in(tmp_path / "out").id.value_counts().tolist() == [2] * 50


def test_a_users_own_table_is_never_written_to(run, tmp_path):
    from deltalake import write_deltalake

    write_deltalake(tmp_path / "theirs", orders(9))
    (tmp_path / "notes.txt").write_text("mine")
    for place in ("theirs", "notes.txt", "."):
        with pytest.raises(ValueError, match="something other"):
            dshift.load(run).write_predictions(orders(40), f"delta:{tmp_path / place}")
    with pytest.raises(ValueError, match="holds no metrics"):
        dshift.load(run).check(orders(40), metrics=tmp_path / "notes.txt")


def test_gauges_follow_each_command_and_outlive_a_failure(run, tmp_path):
    model, file, batch = dshift.load(run), tmp_path / "shop.prom", orders(300, 1)
    done = model.write_predictions(batch, tmp_path / "p.parquet", keep="id", metrics=file)
    figures = dshift.score(tmp_path / "p.parquet", batch, key="id", metrics=file)
    found, success = gauges(file), 'last_success_timestamp_seconds{,command="predict"}'
    assert found['batch_status{,status="ok"}'] == 1 and found["batch_rows{}"] == 300
    assert found["estimated_error_ratio{}"] == done["target_error"]["estimate"]
    assert found["measured_error_ratio{}"] == pytest.approx(1 - figures["accuracy"])
    assert found['measured_recall_ratio{,class="late"}'] == figures["classes"][0]["recall"]
    assert abs(found[success] - time.time()) < 60 and model.result["fingerprint"] in file.read_text()
    command("predict", "no-run", "absent.csv", "--out", "p.csv", "--metrics", file, status=2, cwd=tmp_path)
    assert gauges(file) == found | {'exit_status{,command="predict"}': 2}
    pq.write_table(batch[:0], tmp_path / "empty.parquet")
    command("predict", run, "empty.parquet", "--out", "p.csv", "--metrics", file, status=3, cwd=tmp_path)
    assert gauges(file)['batch_status{,status="broken"}'] == 1 and gauges(file)[success] == found[success]


def test_class_names_are_escaped_in_gauges_and_each_alert_passes_promtool(tmp_path):
    rows = pd.DataFrame({"x": np.arange(100.0), "y": ['a"} 1\nb', "c\\"] * 50})
    dshift.select(rows, "y", committee=1, out=tmp_path / "run").check(rows, metrics=tmp_path / "a.prom")
    assert r'estimated_recall_ratio{,class="a\"} 1\nb"}' in gauges(tmp_path / "a.prom")
    subprocess.run(["promtool", "test", "rules", "alerts_test.yml"], cwd=ROOT / "deploy/prometheus", check=True)


JOB = """
[select]
source = "${SHOP}#history"
label = "outcome"
ignore = ["day"]
committee = 2
out = "run"
[predict]
input = "lake/orders/day={date}"
out = "delta:lake/predictions"
keep = ["id"]
history = "history"
metrics = "shop.prom"
[score]
labels = "lake/labels/day={date-1}"
key = "id"
[update]
[gates.measured]
max_error = 0.3
min_recall = {late = 0.6}
"""


def test_a_job_handles_labels_filled_in_later_a_backfill_and_an_empty_batch(run, tmp_path):
    nights = pa.concat_tables(
        orders(200, n, f"2030-01-0{n}", 1, noise=0.6 if n == 2 else 0) for n in (1, 2)
    ).to_pandas()
    job = JOB[JOB.index("[predict]") : JOB.index("[update]")].replace("[predict]", f'[predict]\nrun = "{run}"')
    (tmp_path / "job.toml").write_text(re.sub("lake/(orders|labels)", "sqlite:///a.db#t", job) + 'by = "region"\n')

    def night(day, labelled_before, status=0):
        rows = nights.astype({"price": float, "day": str})
        with sqlite3.connect(tmp_path / "a.db") as connection:
            known = rows.outcome.where(rows.day < f"2030-01-0{labelled_before}")
            rows.assign(outcome=known).to_sql("t", connection, if_exists="replace", index=False)
        return command("run", "job.toml", "--date", f"2030-01-0{day}", status=status, cwd=tmp_path).stderr

    night(1, 1)
    assert "200 have no key, label or date" in night(2, 1) and "is gone" not in night(2, 2)
    night(3, 3, status=3)
    night(2, 3)
    found = gauges(tmp_path / "shop.prom")
    assert found['batch_status{,status="broken"}'] == 1 and found["measured_error_ratio{}"] > 0.4
    assert len(predictions_in(tmp_path / "lake/predictions")) == 400


def test_a_job_from_postgresql_to_delta_on_its_own_workers_survives_kills(postgresql, spawn, tmp_path):
    from deltalake import DeltaTable, write_deltalake

    in_postgresql(postgresql, history=orders(1500))
    nights = [orders(400, n, f"2030-01-0{n}", 1, noise=0.6 if n == 2 else 0.03) for n in (1, 2, 3)]
    for rows in nights:
        write_deltalake(tmp_path / "lake/orders", rows.drop_columns("outcome"), mode="append", partition_by=["day"])
        write_deltalake(tmp_path / "lake/labels", rows.select(["id", "day", "outcome"]), mode="append")
    DeltaTable(tmp_path / "lake/orders").delete("id % 10 = 0")
    (tmp_path / "job.toml").write_text(JOB)
    address, environment = f"tcp://127.0.0.1:{(port := free_port())}", os.environ | {"SHOP": postgresql}
    dask = [sys.executable, "-m", "dask"]
    spawn(
        *dask,
        "scheduler",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    for _ in range(2):
        spawn(*dask, "worker", address, "--host", "127.0.0.1", "--nthreads", 1, "--no-dashboard", "--no-nanny")
    rng = np.random.default_rng(int(os.environ.get("DSHIFT_KILL_SEED", 0)))
    for night, status in ((1, 0), (2, 0), (3, 3)):
        words = ["run", "job.toml", "--date", f"2030-01-0{night}", "--scheduler", address, "--workers", "2"]
        for stage in ("Labelling", "Committing predictions: 0", "Committing predictions: 1"):
            with subprocess.Popen(
                [*DSHIFT, *words, "--log-format", "json"],
                cwd=tmp_path,
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
            ) as job:
                next((line for line in job.stderr if stage in line), None)
                time.sleep(rng.uniform(0, 0.15))
                job.kill()
        said = command(*words, status=status, cwd=tmp_path, env=environment).stderr
    assert "gates.measured.max_error" in said and "2030-01-02" in said
    written, live = (
        predictions_in(tmp_path / "lake/predictions"),
        pa.concat_tables(nights).to_pandas().query("id % 10 > 0"),
    )
    assert written.id.tolist() == live.id.tolist() and written.dshift_date.tolist() == live.day.tolist()
    wrong = (written.prediction != live.outcome.to_numpy())[written.id // 10**6 == 2].mean()
    found = gauges(tmp_path / "shop.prom")
    assert found["measured_error_ratio{}"] == pytest.approx(wrong) and found["measured_rows{}"] == 360
    assert found["measured_error_low_ratio{}"] > found["measured_usual_error_ratio{}"] + 0.05


def test_a_logged_model_serves_the_batchs_answers_with_its_run_gone(run, spawn, tmp_path, monkeypatch):
    import mlflow

    batch = orders(50, 1).drop_columns(["outcome", "price"]).append_column("price", pa.array(range(50))).to_pandas()
    model = dshift.load(copy := shutil.copytree(run, tmp_path / "run"))
    expected = model.predict_frame(batch).assign(model=model.result["fingerprint"])
    dshift.mlflow.save_model(copy, tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run() as tracked:
        logged = dshift.mlflow.log_model(model, name="orders", registered_model_name="orders")
    shutil.rmtree(copy)
    assert (
        mlflow.get_run(tracked.info.run_id).data.metrics["estimated_error"] == model.result["target_error"]["estimate"]
    )
    assert "region" in logged.signature.inputs.input_names() and (tmp_path / "saved/data/run/report.html").exists()
    assert not [file for file in (tmp_path / "saved").rglob("*") if file.suffix in (".pkl", ".pickle")]
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model("models:/orders/1").predict(batch), expected)

    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    port = free_port()
    spawn(
        "mlflow",
        "models",
        "serve",
        "-m",
        "saved",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        port,
        env=environment,
    )
    until(lambda: listening(port))
    body = f'{{"dataframe_records": {batch.to_json(orient="records", date_format="iso", double_precision=15)}}}'
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
        pd.testing.assert_frame_equal(pd.DataFrame(json.load(answer)["predictions"]), expected, check_dtype=False)
