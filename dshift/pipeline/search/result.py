"""The content of `result.json`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.errors import listing
from dshift.io.classes import Classes
from dshift.maps.recipe import Recipe
from dshift.neighbors.audit import Audit
from dshift.pipeline.search.choice import Choice
from dshift.pipeline.search.intake import Intake
from dshift.selection.evidence import Evidence
from dshift.selection.quality import Quality


def strict(value: Any) -> Any:
    """Strict JSON has no infinities."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def describe_choice(
    choice: Choice, recipes: Sequence[Recipe], evidence: Sequence[Evidence], audits: Sequence[Audit | None]
) -> dict[str, Any]:
    members = [
        {
            "name": recipes[seat.candidate].name,
            "columns": recipes[seat.candidate].columns,
            "k": k,
            "weight": seat.weight,
            "label_share": seat.label_share,
            "engine": audit.engine if audit else "exact",
            "audit": asdict(audit) if audit else None,
        }
        for seat, k, audit in zip(choice.seats, choice.ks, audits, strict=True)
    ]
    seated = {seat.candidate: "committee" for seat in choice.seats} | {choice.seats[0].candidate: "selected"}
    candidates = [
        {
            "name": recipes[i].name,
            **asdict(choice.figures[i]),
            "coverage": target.coverage if (target := evidence[i].target) else None,
            "dimensions": evidence[i].dimensions,
            "fate": seated.get(i, "disagrees" if i in choice.verdict.rivals[:100] else choice.verdict.fates[i]),
        }
        for i in choice.ranking
    ]
    return {
        "selected": {key: members[0][key] for key in ("name", "columns", "k")},
        "verdict": choice.verdict.name,
        "verdict_reason": choice.verdict.reason,
        "disagreement": choice.verdict.disagreement,
        "target_error": asdict(choice.target_error),
        "committee": members,
        "candidates": candidates,
    }


def describe_classes(
    intake: Intake, quality: Quality, predicted: Array | None, truth: Array, mistakes: Array
) -> list[dict[str, Any]]:
    """`predicted` is each class's share of the target's predictions. The last two are of its labelled rows."""
    return [
        {
            "label": value,
            "source_rows": intake.class_sizes[code],
            "source_recall": quality.recalls[code],
            "source_precision": quality.precisions[code],
            "source_auc": quality.aucs[code],
            "target_share": None if predicted is None else float(predicted[code]),
            "target_labels": int(np.sum(truth == code)),
            "target_recall": float(np.mean(~mistakes[truth == code])) if code in truth else None,
        }
        for code, value in enumerate(intake.classes.values)
    ]


def with_quality(result: dict[str, Any], quality: Quality, classes: Classes) -> dict[str, Any]:
    """With the held-out figures, and beside the verdict whatever they should make a user wary of."""
    caveats = []
    if quality.ties_with_guessing and result["verdict"] != "no-candidate-fits":
        ranks = f" Its probabilities rank rows with an AUC of {quality.auc:.2f}." if quality.auc else ""
        caveats.append(
            f"On held-out source rows it is right {quality.accuracy:.1%} of the time, which does not clearly beat "
            f"always guessing the commonest class ({quality.baseline:.1%}).{ranks}"
        )
    if quality.never_predicted:
        names = listing(classes.values[code] for code in quality.never_predicted)
        caveats.append(f"On held-out source rows it never predicts {names}.")
    figures = {"rows": quality.rows, "accuracy": quality.accuracy, "baseline": quality.baseline, "auc": quality.auc}
    figures["ties_with_guessing"] = quality.ties_with_guessing
    return result | {"quality": figures, "verdict_reason": " ".join([result["verdict_reason"], *caveats])}


def leak_warnings(leaks: dict[str, float]) -> list[str]:
    if not leaks:
        return []
    return [
        f"Possible leak: {listing(leaks)} alone predicts the label almost perfectly ({max(leaks.values()):.1%}). "
        "If it would not be known when a prediction is needed, pass it to --ignore."
    ]


def audit_warnings(audits: Sequence[Audit | None], has_target: bool) -> list[str]:
    warnings = []
    for audit in filter(None, audits):
        if audit.engine != audit.tried:
            warnings.append(
                f"{audit.tried} agreed with exact votes on {audit.agreement:.1%} of rows, at recall "
                f"{audit.recall:.2f}, so the model searches exactly."
            )
        elif not has_target:
            warnings.append(
                f"{audit.engine} was audited on source rows alone. Give --target to audit it on shifted ones."
            )
    return list(dict.fromkeys(warnings))


def model_warnings(chosen: Evidence, audits: Sequence[Audit | None], leaks: dict[str, float]) -> list[str]:
    warnings = leak_warnings(leaks)
    if chosen.target and chosen.target.coverage < 0.5 and chosen.target.margin > 0.5:
        warnings.append(
            f"Under the selected map, only {chosen.target.coverage:.0%} of the target lies near the source."
        )
    return warnings + audit_warnings(audits, bool(chosen.target))
