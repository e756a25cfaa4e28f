"""Rendering the pages of a run, a history, a diagnosis and a backtest. Each is one HTML file, which loads nothing."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from dshift.report import charts, history_words, trends, words
from dshift.results.backtests import BacktestResult
from dshift.results.base import Record
from dshift.results.diagnosis import CAUSES, DiagnoseResult
from dshift.results.monitored import monitored_records

if TYPE_CHECKING:
    from jinja2 import Environment

CANDIDATE_METRICS = (
    "score",
    "source_loss",
    "source_error",
    "vote_error",
    "source_margin",
    "coverage",
    "target_margin",
    "target_risk",
)
# The keys that a result of an earlier release may lack.
LATER_KEYS = ("quality", "validation", "genes", "decision", "importances", "encoders", "shift", "monitored")


def render_report(result: Mapping[str, Any]) -> bytes:
    """Return the report of a `select`, given its result."""
    metrics = [key for key in CANDIDATE_METRICS if result["candidates"][0].get(key) is not None]
    return _render_template("page.html", result={**dict.fromkeys(LATER_KEYS), **result}, columns=metrics)


def render_history(batches: Sequence[Mapping[str, Any]], events: Sequence[Mapping[str, Any]] = ()) -> bytes:
    """Return the page of a history, given the record of each batch and of each event, oldest first."""
    header = history_words.header(batches, events)
    page = (
        _environment()
        .get_template("history.html")
        .render(
            batches=batches,
            monitored=monitored_records(batches),
            events=events,
            header=header,
            diagnosed=history_words.standing_diagnosis(batches, events),
        )
    )
    return page.encode()


def render_diagnosis(result: DiagnoseResult, table_name: str) -> bytes:
    """Return the page of a `diagnose`, given its result and the name of its labelled table."""
    return _environment().get_template("diagnosis.html").render(result=result, table_name=table_name).encode()


def render_backtest(result: BacktestResult, job_file: str) -> bytes:
    """Return the page of a `backtest`, given its result and the text of the job file that it recommends."""
    return _environment().get_template("backtest.html").render(result=result, job_file=job_file).encode()


def _render_template(template: str, **content: Any) -> bytes:
    """Fill in a template of this package."""
    # The templates test for missing keys, which a typed result's attributes would hide.
    plain_content = Record.from_dict(content).to_dict()
    return _environment().get_template(template).render(**plain_content).encode()


@cache
def _environment() -> "Environment":
    """Return the templates' environment, which escapes all users' text and compiles each template once."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("dshift.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "number": words.format_number,
        "percent": words.format_percent,
        "count": "{:,}".format,
        "shift_in_words": words.describe_shift,
    }
    environment.globals |= {"words": words, "history_words": history_words, "charts": charts, "trends": trends}
    environment.globals["causes"] = CAUSES
    return environment
