"""The result in words, for the terminal and the page alike."""

from typing import Any

HEADLINES = {
    "decided-by-source": "The source was enough to decide.",
    "decided-by-unlabeled": "The unlabelled target rows settled it.",
    "decided-by-labels": "The target's labels settled it.",
    "needs-unlabeled": "The source alone cannot decide.",
    "needs-labels": "The data at hand cannot decide.",
    "no-candidate-fits": "No candidate fits.",
}
FATES = {
    "selected": "selected",
    "committee": "votes in the committee",
    "source-loss": "classifies the source worse",
    "target-uncovered": "leaves the target far from the source",
    "target-labels": "refuted by the target's labels",
    "disagrees": "fits too, but disagrees on the target",
    "survives": "fits too, with a lower score",
}


def next_step(result: dict[str, Any]) -> str:
    verdict, rows = result["verdict"], result["rows"]
    if verdict == "needs-unlabeled":
        return "Run select again with unlabelled target rows as --target."
    if verdict == "needs-labels":
        more = "more " if "labeled" in rows else ""
        which = " `dshift ask` writes the ones most worth it." if "target" in rows else ""
        return f"Label some 25 {more}target rows, and pass them as --target-labeled.{which}"
    if verdict == "no-candidate-fits":
        return (
            "Do not rely on these predictions. Try other columns or --candidates, or label target rows to learn from."
        )
    check = (
        "" if "labeled" in rows else " This assumes that some candidate is right; a few target labels would test that."
    )
    return f"Label the target with `dshift predict`.{check}"


def fate(candidate: dict[str, Any], result: dict[str, Any]) -> str:
    if candidate["score"] is None:
        return FATES["source-loss"]
    dropped = candidate["fate"] == "survives" and candidate["rows"] < result["candidates"][0]["rows"]
    return f"dropped after {candidate['rows']:,} rows" if dropped else FATES[candidate["fate"]]


def figure(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "–"
    return f"{value:.3f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.1e}"


def percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def error_range(error: dict[str, Any]) -> str:
    return f"{error['estimate']:.1%} ({error['low']:.1%} to {error['high']:.1%})"
