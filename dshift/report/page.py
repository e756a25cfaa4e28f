"""`report.html`: one file, which loads nothing."""

from typing import Any

from dshift.report import charts, words

COLUMNS = ("score", "source_loss", "source_margin", "coverage", "target_margin", "target_risk")


def render(result: dict[str, Any]) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("dshift.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": words.figure, "percent": words.percent, "count": "{:,}".format}
    columns = [key for key in COLUMNS if result["candidates"][0][key] is not None]
    return (
        environment.get_template("page.html")
        .render(result=result, columns=columns, words=words, charts=charts)
        .encode()
    )
