"""A run's report and a history's page: one file each, which loads nothing."""

from typing import Any

from dshift.report import charts, words

COLUMNS = (
    "score",
    "source_loss",
    "source_error",
    "vote_error",
    "source_margin",
    "coverage",
    "target_margin",
    "target_risk",
)
LATER_KEYS = (
    "quality",
    "validation",
    "genes",
    "decision",
    "importances",
    "encoders",
    "shift",
)  # that earlier results lack


def render(result: dict[str, Any]) -> bytes:
    columns = [key for key in COLUMNS if result["candidates"][0].get(key) is not None]
    return _page("page.html", result=dict.fromkeys(LATER_KEYS) | result, columns=columns)


def render_history(nights: list[dict[str, Any]]) -> bytes:
    return _page("history.html", nights=nights)


def _page(template: str, **content: Any) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("dshift.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": words.figure, "percent": words.percent, "count": "{:,}".format}
    return environment.get_template(template).render(words=words, charts=charts, **content).encode()
