"""The content of `result.json`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dshift.errors import listing
from dshift.io.classes import Classes
from dshift.maps.recipe import Recipe
from dshift.neighbors.audit import Audit
from dshift.pipeline.search.choice import Choice
from dshift.selection.evidence import Evidence
from dshift.selection.loss import HeldOut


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
    classes: Classes, counts: Sequence[int], choice: Choice, chosen: Evidence, scored: HeldOut
) -> list[dict[str, Any]]:
    def mean(values: np.ndarray) -> float | None:
        return float(values.mean()) if len(values) else None

    return [
        {
            "label": value,
            "source_rows": counts[code],
            "source_recall": mean(chosen.guesses[scored.labels == code] == code),
            "target_share": mean(chosen.target.guesses == code) if chosen.target else None,
            "target_labels": int(np.sum(choice.label_truth == code)),
            "target_recall": mean(~choice.label_mistakes[choice.label_truth == code]),
        }
        for code, value in enumerate(classes.values)
    ]


def model_warnings(chosen: Evidence, audits: Sequence[Audit | None], leaks: dict[str, float]) -> list[str]:
    warnings = []
    if leaks:
        warnings.append(
            f"Possible leak: {listing(leaks)} alone predicts the label almost perfectly ({max(leaks.values()):.1%}). "
            "If it would not be known when a prediction is needed, pass it to --ignore."
        )
    if chosen.target and chosen.target.coverage < 0.5 and chosen.target.margin > 0.5:
        warnings.append(
            f"Under the selected map, only {chosen.target.coverage:.0%} of the target lies near the source."
        )
    for audit in filter(None, audits):
        if audit.engine != audit.tried:
            warnings.append(
                f"{audit.tried} agreed with exact votes on {audit.agreement:.1%} of rows, at recall "
                f"{audit.recall:.2f}, so the model searches exactly."
            )
        elif not chosen.target:
            warnings.append(
                f"{audit.engine} was audited on source rows alone. Give --target to audit it on shifted ones."
            )
    return list(dict.fromkeys(warnings))
