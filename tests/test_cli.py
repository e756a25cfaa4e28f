"""The command line runs from end to end, and answers bad input with one clear message."""

import contextlib
import json
import logging
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dshift.cli.main import main
from tests.helpers import DSHIFT, blobs, dshift, free_port, planted, result_of


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = blobs(200)
    table.to_csv("good.csv", index=False)
    table.assign(label=1).to_csv("one-class.csv", index=False)
    table[:0].to_csv("no-rows.csv", index=False)
    table[:0].to_parquet("no-rows.parquet")
    table.assign(b=np.inf).to_parquet("infinite.parquet")
    table.drop(columns="c").to_csv("narrow.csv", index=False)
    pd.DataFrame(np.zeros((5, 60))).add_prefix("g").assign(label=[0, 1, 0, 1, 0]).to_csv("wide.csv", index=False)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "fake.parquet").write_text("a,b\n")
    return tmp_path


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--source absent.csv", "absent.csv does not exist"),
        ("--source absent.zarr", "absent.zarr does not exist"),
        ("--source one-class.csv", "only one class"),
        ("--source no-rows.csv", "no-rows.csv has no rows"),
        ("--source no-rows.parquet", "no-rows.parquet has no rows"),
        ("--source empty.csv", "empty.csv has no rows"),
        ("--source fake.parquet", "not a readable Parquet file"),
        ("--source infinite.parquet", "column 'b' is infinite in row 1"),
        ("--label labl", "Did you mean 'label'"),
        ("--label a", "continuous or an id"),
        ("--target narrow.csv", "narrow.csv has no column 'c'"),
        ("--target no-rows.csv", "no-rows.csv has no rows"),
        ("--ignore z", "no column 'z'"),
        ("--ignore a,b", "repeat the option"),
        ("--target-labeled good.csv --target-labeled narrow.csv", "narrow.csv lacks 'c'"),
        ("--k 3 --k 5", "--k was given 2 times"),
        ("--budget 0", "--budget must be"),
        ("--domain site", "no column 'site'"),
        ("--domain label", "is the label"),
        ("--weight a", "a weight of zero or more"),
        ("--candidates subset:2", "is not a SPEC"),
        ("--candidates subsets:0", "is not a SPEC"),
        ("--candidates subsets:5", "needs 5 columns"),
        ("--candidates columns:a,label", "which is the label"),
        ("--candidates embedding:a", "wrong kind of array"),
        ("--source wide.csv --candidates subsets:30", "the limit is 20,000"),
        ("--rule best", "--rule must be one of"),
        ("--rule contraction", "Give --target"),
        ("--rule target-risk", "Give --target-labeled"),
        ("--k 0", "--k must be"),
        ("--workers 0", "--workers must be"),
        ("--memory-limit lots", "is no size"),
        ("--memory-limit 100MiB", "Raise --memory-limit"),
        ("--out good.csv", "is a file"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(words, message, files, monkeypatch, capsys):
    before = sorted(files.iterdir())
    usual = {"--source": "good.csv", "--label": "label", "--out": "run"}
    words += "".join(f" {option} {value}" for option, value in usual.items() if option not in words.split())
    monkeypatch.setattr(sys, "argv", f"dshift select {words}".split())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name, value in {"handlers": [], "propagate": True, "level": 0}.items():  # so that they are put back
        monkeypatch.setattr(logging.getLogger("dshift"), name, value)
    with pytest.raises(SystemExit) as stop:
        main()
    errors = [line for line in capsys.readouterr().err.splitlines() if not line[:2].isdigit()]
    assert stop.value.code == 2 and len(errors) == 1 and message in errors[0]
    assert sorted(files.iterdir()) == before


@pytest.mark.extended
def test_an_unreachable_scheduler_gets_one_message_and_leaves_no_run(files):
    address = f"tcp://127.0.0.1:{free_port()}"
    (files / "late.toml").write_text(
        '[select]\nsource = "good.csv"\nlabel = "label"\nout = "run"\n[cluster]\ntimeout = 1'
    )
    done = dshift("run", "late.toml", status=1, env=os.environ | {"DASK_SCHEDULER_ADDRESS": address})
    assert len(done.stderr.splitlines()) == 1 and address in done.stderr and not (files / "run").exists()


def test_help_shows_no_type_beside_a_flag():
    assert not re.search("(?i)bool", dshift("--help").stdout + dshift("select", "--help").stdout)


def test_select_predict_ask_and_status_work_in_sequence(files):
    planted(3000).to_parquet("s.parquet")
    target = planted(1000, shifted=True)
    target.iloc[:, ::-1].to_csv("t.csv", index=False)
    words = ["select", "--source=s.parquet", "--target=t.csv", "--label=label", "--candidates=subsets:2", "--out=run"]
    plan = dshift(*words, "--dry-run").stdout
    assert "Candidates: 10" in plan and "Projected memory" in plan and not (files / "run").exists()
    done = dshift(*words)
    assert "Selected: columns:f0,f1" in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert sorted(path.name for path in (files / "run").iterdir()) == [
        "models",
        "report.html",
        "result.json",
        "sources",
    ]
    assert {"name", "source_loss", "source_margin", "target_margin", "target_risk"} < set(
        result_of("run")["candidates"][0]
    )
    logged = dshift(*["predict", "run", "t.csv", "--out", "p.parquet", "--log-format", "json"]).stderr
    assert json.loads(logged.splitlines()[-1])["stage"] == "Writing predictions"
    assert np.mean(pd.read_parquet("p.parquet").prediction == target.label) > 0.9
    dshift(*["ask", "run", "--rows", "7", "--out", "ask.csv"])
    assert len(pd.read_csv("ask.csv")) == 7
    assert "decided-by-unlabeled" in dshift("status", "run").stdout
    assert "--overwrite" in dshift(*words, "--k", 3, status=2).stderr


@pytest.mark.extended
def test_the_demo_gains_accuracy_and_draws_progress_bars_on_a_terminal():
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*DSHIFT, "demo", "--rows", "20000"],
        stderr=theirs,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    drawn = b""
    with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:  # the terminal's end
        while chunk := terminal.read(4096):
            drawn += chunk
    before, after = map(float, re.findall(r"Target accuracy .*: ([\d.]+)%", process.communicate()[0]))
    assert process.returncode == 0 and before < 65 and after > 94 and "━" in drawn.decode()


@pytest.mark.extended
def test_a_small_job_neither_imports_pynndescent_nor_needs_a_main_guard(files):
    (files / "script.py").write_text(
        "import os, sys, dshift\nprint('started')\nthreads = os.environ.get('OMP_NUM_THREADS')\n"
        "dshift.select('good.csv', 'label', out='one')\n"
        "dshift.select('good.csv', 'label', out='two', candidates='subsets:2', workers=1)\n"
        "assert 'pynndescent' not in sys.modules and os.environ.get('OMP_NUM_THREADS') == threads\n"
    )
    assert (
        subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True, timeout=120).stdout
        == "started\n"
    )


def test_output_is_escaped_in_a_locale_that_cannot_encode_it():
    assert "log\\u2082" in dshift("bounds", "--candidates", 8, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
