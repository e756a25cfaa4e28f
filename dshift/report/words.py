"""A result's numbers and verdicts as sentences, for the terminal and the HTML pages alike."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]
UNKNOWN = "–"  # in place of a number that was not measured
MIN_USABLE_RECALL = 0.2  # of a rare class
MAX_MOVED_COLUMNS = 3
CAUSE_MEANINGS = {
    "covariate_shift": "Harder or easier rows have become commoner.",
    "concept_shift": "The same kind of row has other labels than it had.",
    "unsupported": "The model has never seen their like.",
}
POLICY_MEANINGS = {
    "fixed": "Selected once.",
    "updated": "Learns from each period's labels.",
    "updated-realigned": "Also adapts to each batch.",
    "monitored": "Your own model.",
}
USABLE = "These predictions can be used."
WITH_CARE = "Use these predictions with care."
HEADLINES = {
    "decided-by-source": USABLE,
    "decided-by-unlabeled": USABLE,
    "decided-by-labels": USABLE,
    "needs-unlabeled": f"{WITH_CARE} The source alone cannot say how good they are.",
    "needs-labels": f"{WITH_CARE} It takes target labels to say how good they are.",
    "no-candidate-fits": "Do not use these predictions.",
}
# No shift, covariate shift, label shift and conditional shift, by the result's names for them.
SHIFTS = {
    "none": "Nothing has moved: the target looks like the source.",
    "population": "The target looks like another part of the population, measured in the same way.",
    "class-shares": "The target has other class shares, and each class looks as it does in the source.",
    "measurements": "The target's measurements have drifted from the source's.",
}
# What became of a candidate, by its `fate` in the result.
OUTCOMES = {
    "selected": "selected",
    "committee": "votes in the committee",
    "source-loss": "classifies the source worse",
    "target-uncovered": "leaves the target far from the source",
    "target-labels": "refuted by the target's labels",
    "disagrees": "fits too, but disagrees on the target",
    "survives": "fits too, with a lower score",
}
ERROR_BASES = {"labels": "going by the target's labels", "domains": "going by the source's other domains"}
GENE_VALUES = {"counts": "raw counts", "logged": "logged values", "scaled": "scaled values"}


def headline(result: Json) -> str:
    """Return the sentence that says whether a run's predictions can be used.

    It follows from the verdict, unless the model decides by accuracy and misses a rare class or ties with guessing.
    """
    by_verdict = HEADLINES[result["verdict"]]
    if by_verdict != USABLE or _has_decision_rule(result):
        return by_verdict
    rare = _rare_class_metrics(result)
    if rare:
        if rare["recall"] >= MIN_USABLE_RECALL:
            return USABLE
        return f"{WITH_CARE} They miss most of {rare['name']!r}: set a cut with --decide f1:{rare['name']}."
    if (result.get("quality") or {}).get("ties_with_guessing"):
        return f"{WITH_CARE} They do not clearly beat always guessing the commonest class."
    return USABLE


def headline_style(result: Json) -> str:
    """Return the CSS class of the headline, which makes it green, amber or red."""
    sentence = headline(result)
    if sentence == USABLE:
        return "decided"
    return "needs" if sentence.startswith(WITH_CARE) else "no"


def next_step(result: Json) -> str:
    """Return what to do next, given a run's verdict."""
    verdict = result["verdict"]
    if verdict == "needs-unlabeled":
        return "Run select again with unlabelled target rows as --target."
    if verdict == "needs-labels":
        more = "more " if "labeled" in result["rows"] else ""
        which = " `dshift ask` writes the ones most worth it." if "target" in result["rows"] else ""
        return f"Label some 25 {more}target rows, and pass them as --target-labeled.{which}"
    if verdict == "no-candidate-fits":
        return (
            "Do not rely on these predictions. Try other columns or --candidates, or label target rows to learn from."
        )
    step = "Label the target with `dshift predict`."
    if result["target_error"]["basis"] == "assumption":
        return f"{step} This assumes that some candidate is right; a few target labels would test that."
    return step


def describe_rare_class(result: Json) -> str | None:
    """Return the recall and precision to expect of the run's rare class, or None if it has no such class."""
    rare = _rare_class_metrics(result)
    if rare is None:
        return None
    precision = rare["precision"]
    right = "" if precision is None else f", and {precision:.0%} of the rows so predicted to be right"
    others = f"F1 {rare['f1']:.2f}, AUC {format_number(rare['auc'])}"
    return f"Expect {rare['recall']:.0%} of {rare['name']!r} to be found{right} ({others})."


def describe_expected_accuracy(error: Json) -> str:
    """Return the accuracy to expect, with its interval and its basis, given an estimate of the target's error."""
    if error["high"] == 1:
        return "Nothing can say how many of them are right."
    basis = ERROR_BASES.get(error["basis"], "though nothing could check that")
    return (
        f"Expect about {1 - error['estimate']:.0%} of them to be right, and between {1 - error['high']:.0%} and "
        f"{1 - error['low']:.0%}, {basis}."
    )


def describe_source_quality(result: Json) -> str:
    """Return how well the model does on held-out source rows."""
    quality = result["quality"]
    auc = "" if quality["auc"] is None else f"; AUC {quality['auc']:.3f}"
    if not _has_decision_rule(result):
        guessing = f"always guessing the commonest class gets {quality['baseline']:.1%}"
        return f"{quality['accuracy']:.1%} right, where {guessing}{auc}."
    recall = ""
    for each in result["classes"]:
        if each["label"] == result["rare_class"]:
            recall += f"{format_percent(each['source_recall'])} of {each['label']!r} found, and "
    return f"{recall}{quality['accuracy']:.1%} of all rows right under this rule{auc}."


def describe_shift(result: Json) -> str:
    """Return the kind of shift, the columns that moved most, and what was done about it."""
    diagnosis = result["shift"]
    targets = result["validation"]["targets"]
    columns = diagnosis["columns"][:MAX_MOVED_COLUMNS]
    moved = f" Moved most: {', '.join(columns)}." if columns else ""
    was_adapted = any(target["adapted"] or target["labels"] for target in targets)
    if was_adapted and len(targets) == 1:
        action = f"dshift adapted to it: {describe_adaptation(targets[0])}."
    elif was_adapted:
        action = "dshift adapted to each of its domains as far as that one's evidence allowed."
    elif diagnosis["avoided"]:
        action = "dshift chose a map that ignores what drifted."
    else:
        action = "dshift left the target alone."
    return f"{SHIFTS[diagnosis['kind']]}{moved} {action}"


def describe_adaptation(target: Json) -> str:
    """Return the steps by which the model was adapted to one domain of the target."""
    steps = list(target["adapted"])
    if target["labels"]:
        steps.append(f"corrected on {target['labels']:,} labels")
    return "; ".join(steps) or "left alone"


def describe_outcome(candidate: Json) -> str:
    """Return why a candidate was selected or left out. One with no score was dropped for its source loss."""
    return OUTCOMES["source-loss" if candidate["score"] is None else candidate["fate"]]


def describe_genes(genes: Json) -> str:
    """Return how many genes the tables share, what each table holds, and how the values were prepared."""
    tables = []
    for role, table in genes["tables"].items():
        name = "labelled target" if role == "labeled" else role
        tables.append(f"the {name} has {table['genes']:,}, as {GENE_VALUES[table['values']]} in {table['layer']}")
    return f"Genes: {genes['shared']:,} are shared ({'; '.join(tables)}). Taken: {', '.join(genes['steps'])}."


def format_number(value: float | str | None) -> str:
    """Format a metric to three decimals, or with an exponent if it is tiny or huge. Text, such as "inf", stays."""
    if value is None or isinstance(value, str):
        return value or UNKNOWN
    return f"{value:.3f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.1e}"


def format_percent(value: float | None) -> str:
    """Format a fraction as a percentage."""
    return UNKNOWN if value is None else f"{value:.1%}"


def format_interval(value: float, low: float, high: float) -> str:
    """Format a fraction and its interval as percentages."""
    return f"{value:.1%} ({low:.1%} to {high:.1%})"


def format_estimate(estimate: Json) -> str:
    """Format a record's `estimate`, `low` and `high` as percentages."""
    return format_interval(estimate["estimate"], estimate["low"], estimate["high"])


def _has_decision_rule(result: Json) -> bool:
    """Tell whether `--decide` gives up accuracy for something else."""
    return (result.get("decision") or {}).get("rule", "accuracy") != "accuracy"


def _rare_class_metrics(result: Json) -> Json | None:
    """Return the metrics to expect of the run's rare class, or None if it has no such class."""
    expected = (result.get("decision") or {}).get("expected", ())
    return next((metrics for metrics in expected if metrics["name"] == result["rare_class"]), None)
