"""The manual's examples run, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

import dshift as api
from dshift.lifecycle.jobs import Job
from dshift.model import Model
from tests.helpers import ROOT, absent, dshift, need_packages, tissue

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```(python|sh|toml)\n(.*?)```", re.DOTALL)


def pages_with_examples():
    for page in PAGES[1:]:
        if BLOCK.search(page.read_text()):
            slow = page.stem in ("tutorial", "single-cell", "text-and-pictures", "databases-and-alerts", "monitoring")
            yield pytest.param(page, id=page.name, marks=[pytest.mark.extended] if slow else [])


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_every_example_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    shutil.copytree(ROOT / "pipelines", "pipelines")
    if page.name == "single-cell.md":  # the two files that its reader brings
        monkeypatch.setenv("MPLBACKEND", "agg")
        tissue(500, 0, batches="ab").write_h5ad("reference.h5ad")
        tissue(300, 1, types=range(5), batches="c").write_h5ad("query.h5ad")
    if page.name == "text-and-pictures.md" and not all(map(find_spec, ("sentence_transformers", "timm"))):
        absent("the `text` or the `image` extra")
    if page.name == "databases-and-alerts.md":
        need_packages("deltalake", "mlflow")
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Job.model_validate(tomllib.loads(code))
            for name in re.findall(r"\A# (\w+\.toml)", code):
                Path(name).write_text(code)
        else:
            for line in code.splitlines():
                dshift(*shlex.split(line, comments=True)[1:], status=3 if line.endswith("# exits 3") else 0)
    assert page.name != "single-cell.md" or Path("joint.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_in_the_manual_leads_to_a_file_and_heading_that_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_ci_calls_the_readmes_test_command():
    command = re.search(r"^python3 .*pytest", PAGES[0].read_text(), re.MULTILINE)[0]
    assert command in (ROOT / ".ci" / "run").read_text()


@pytest.mark.extended
def test_the_theorems_benchmark_prints_its_verdicts_and_draws_its_plot(tmp_path):
    argv = [sys.executable, "-m", "benchmarks.accuracy.theorems", "--seeds", "1", "--out", tmp_path / "figure.png"]
    printed = subprocess.run(argv, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert "needs-unlabeled 1/1" in printed and "needs-labels 1/1" in printed and (tmp_path / "figure.png").exists()


def test_every_public_parameter_is_documented():
    classes = api.ShiftClassifier, api.ReweightedClassifier, Model
    named = [getattr(api, name) for name in api.__all__ if not re.search("bounds|Error|Result", name)]
    named += [each for each in vars(api.bounds).values() if getattr(each, "__module__", "") == "dshift.bounds"]
    named += [each for kind in classes for each in vars(kind).values() if inspect.isfunction(each)]
    public = [each for each in named if not each.__name__.startswith("_") and each is not api.bounds.Bound]
    lacking = [
        f"{each.__qualname__}({name})"
        for each in public
        for name in inspect.signature(each).parameters
        if name != "self" and not re.search(rf"^ +{name}: \S", each.__doc__ or "", re.MULTILINE)
    ]
    assert len(public) > 40 and not lacking
