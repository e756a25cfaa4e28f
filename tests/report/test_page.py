"""The report in a real browser."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import dshift
from dshift.data.files.location import Location
from dshift.data.tables.frames import FrameTable
from dshift.lifecycle.history import History
from dshift.pipeline.prediction.history import BatchVersion
from dshift.report.page import render_history, render_report
from tests.adopting.claims import claims
from tests.helpers import blobs, figure1, need, sites

pytestmark = pytest.mark.extended
HOSTILE = "<img src=x onerror=alert(1)></script>"


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    page, events, visited = browser.new_page(viewport={"width": 420, "height": 800}), [], []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("pageerror", "dialog", "console"):
        page.on(kind, events.append)

    def go(path):
        visited.append(path.as_uri())
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(folded => folded.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        return page

    yield go
    assert events == visited  # nothing else was loaded, and nothing went wrong


def test_the_report_shows_the_result_and_escapes_html_in_users_names(visit, tmp_path):
    source, target = (
        frame.rename(columns={"y": HOSTILE}).replace({"label": {0: "<b>no</b>", 1: "yes"}})
        for frame in figure1("b", 600)
    )
    dshift.select(source, "label", target=target, target_labeled=target[:30], candidates="subsets:1", out=tmp_path)
    page = visit(tmp_path / "report.html")
    assert page.inner_text("#verdict") == "decided-by-labels" and page.inner_text("#selected") == f"columns:{HOSTILE}"
    assert page.inner_text("#error").endswith("% (0.0% to 13.9%)")
    assert page.locator("#shifts tbody td").first.inner_text() == "x" and "<b>no</b>" in page.inner_text("#classes")
    assert page.locator("#trade-off circle").count() == 2 and page.locator("circle.target").count() == 600
    assert page.locator("img, b").count() == 0 and HOSTILE in page.inner_text("#warnings")


@pytest.mark.parametrize("rule", ["auto", "source-margin", "contraction", "target-risk"])
def test_every_rule_has_a_page(rule, visit, tmp_path):
    extra = {"contraction": {"target": blobs(90)}, "target-risk": {"target_labeled": blobs(20)}}.get(rule, {})
    result = dshift.select(blobs(300), "label", rule=rule, out=tmp_path, **extra).result
    assert visit(tmp_path / "report.html").locator("#candidates tbody tr").count() == len(result["candidates"])


def test_five_thousand_candidates_stay_usable(visit, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 101))).add_prefix("g").assign(label=[0, 1] * 20)
    result = dshift.select(table, "label", target=table, candidates="subsets:1", out=tmp_path).result
    result["candidates"] = [
        row | {"name": f"{row['name']}/{copy}"} for copy in range(50) for row in result["candidates"]
    ]
    (tmp_path / "huge.html").write_bytes(render_report(result))
    page = visit(tmp_path / "huge.html")
    rows = page.locator("#candidates tbody tr:not([hidden])")
    assert rows.count() == 25 and page.inner_text("#shown") == "25 of 5,050"
    page.click("#more")
    assert rows.count() == 100
    page.fill("#filter", "G100/49")
    assert rows.count() == 1 and "g100/49" in rows.inner_text()


def assert_opens_with_the_decision(page):
    header = page.locator("header")
    assert header.bounding_box()["height"] < 700 and not re.search("[Ͱ-Ͽ]", header.inner_text())
    assert "predictions" in page.inner_text("h1") and "right" in page.inner_text("#expect")
    assert "Next:" in header.inner_text()


def test_a_run_shows_its_held_out_domains_and_what_moved(visit, tmp_path):
    source = sites(200, [[4, -4, 0, 0], [-4, 0, 4, 0], [0, 4, -4, 0]], names=["A", "B", HOSTILE])
    dshift.select(source, "label", domain="site", target=blobs(300, seed=9, shift=[-4, 4, 0, 0]), out=tmp_path)
    page = visit(tmp_path / "report.html")
    assert_opens_with_the_decision(page)
    assert page.locator("#held-out tbody tr").count() == 3 and HOSTILE in page.inner_text("#held-out")
    assert "aligned to the source" in page.inner_text("#adapted")
    assert "measurements have drifted" in page.inner_text("#shift") and "aligned" in page.inner_text("#shift")
    assert page.locator("#moved figure").count() >= 2
    assert page.locator("#moved rect.c0").count() == page.locator("#moved rect.c1").count() > 20


@pytest.mark.parametrize("count", [1, 10, 400])
def test_a_history_page_shows_each_batchs_status_error_and_change_of_model(count, visit, tmp_path):
    batch = blobs(300).rename(columns={"a": HOSTILE})
    model = dshift.select(batch, "label", candidates="subsets:4", out=tmp_path / "run")
    checks = model.check(batch.assign(**{HOSTILE: 1.0})), model.check(batch)
    history = History(Location.of(tmp_path / "history"), render_history)
    history.add_batch(BatchVersion("0" * 20), "1" * 20, FrameTable(batch, HOSTILE), checks[0])
    first = history.reported_records()[0]
    score = {"matched": 50, "accuracy": 0.9, "error": {"value": 0.1, "low": 0.04, "high": 0.2}}
    nights = [
        first | checks[ago % 7 > 0] | {"score": score if ago % 2 else None, "model": str(ago > 4)}
        for ago in reversed(range(count))
    ]
    events = [{"kind": "gate", "date": first["date"], "name": HOSTILE, "words": [f"the batch is {HOSTILE}"]}]
    (tmp_path / "page.html").write_bytes(render_history(nights, events))
    page = visit(tmp_path / "page.html")
    assert_opens_with_the_decision(page)
    assert page.inner_text("#status") == "broken" and f"{HOSTILE} is stuck at 1" in page.inner_text("header")
    assert page.locator("#statuses rect").count() == page.locator("#batches tbody tr").count() == count
    assert page.locator("#errors .true").count() == count // 2 and page.locator("img").count() == 0
    assert HOSTILE in page.inner_text("#gates") and page.locator(".trend").count() >= 8
    assert page.locator("#errors .change").count() == (count > 5)
    assert page.locator(".moved rect.broken").count() == -(-count // 7)


def hostile_claims(rows, seed, has_drifted=False):
    """Claims whose column, category and class are markup. After the drift, that category's labels are flipped."""
    frame = claims(rows, seed).replace({"north": HOSTILE, "fraud": "<b>fraud</b>"})
    is_flipped = (frame.region == HOSTILE) & has_drifted
    frame.loc[is_flipped, "label"] = np.where(frame.label[is_flipped] == "ok", "<b>fraud</b>", "ok")
    return frame.rename(columns={"region": f"<i>{HOSTILE}", "p_fraud": "</pre><u>"})


def test_a_diagnosis_shows_its_causes_and_keeps_users_text_as_text(visit, tmp_path):
    scores = {"<b>fraud</b>": "</pre><u>"}
    model = dshift.select(hostile_claims(2000, 0), "label", scores=scores, ignore=["id"], out=tmp_path / "run")
    hostile_claims(2000, 1, has_drifted=True).to_parquet(late := tmp_path / "<img src=x>.parquet")
    result = model.diagnose(late, tmp_path / "why.html")
    page = visit(tmp_path / "why.html")
    assert page.inner_text("h1") == result.headline() and "concept drift" in result.headline()
    for model_id in ("own", "monitored"):
        assert page.inner_text(f"#{model_id}-segments td") == f"<i>{HOSTILE} is {HOSTILE}"
        assert page.locator(f"#{model_id}-causes rect").nth(1).bounding_box()["width"] > 20
    assert page.locator("img, i, b, u").count() == 0


def test_a_backtest_shows_each_policy_and_keeps_users_text_as_text(visit, tmp_path):
    weeks = [hostile_claims(700, week, has_drifted=week >= 2).assign(week=week) for week in range(5)]
    weeks[-1]["</pre><u>"] = np.nan
    pd.concat(weeks).to_parquet(source := tmp_path / "<img src=x>.parquet", index=False)
    options = {"time": "week", "start": 2, "scores": {"<b>fraud</b>": "</pre><u>"}, "ignore": ["id"]}
    result = dshift.backtest(source, "label", out=tmp_path / "out", **options)
    page = visit(tmp_path / "out" / "report.html")
    assert page.inner_text("h1") == result.headline() and page.locator("#policies tbody tr").count() == 4
    assert page.locator("#accuracy path:not(.dots)").count() == 4 and page.locator(".statuses rect.broken").count() == 3
    assert page.text_content("#job") == (tmp_path / "out" / "job.toml").read_text()
    assert "</pre><u> is blank" in page.inner_text(".alarm") and page.locator("img, i, b, u").count() == 0

    page = visit(tmp_path / "out" / page.get_attribute("a", "href"))
    assert page.inner_text("#monitored-segments td") == f"<i>{HOSTILE} is {HOSTILE}"
    assert page.locator("#monitored-errors circle.true").count() == 2 and page.locator("img, i, b, u").count() == 0
