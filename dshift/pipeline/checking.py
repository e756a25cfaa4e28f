"""`check` and `realign`, which are done on a sample of the batch."""

from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from dshift.adapting.batches import outlook_of, realigned
from dshift.deciding.basis import UNCHECKED_SHARE_SPREAD, Basis, inflation_of
from dshift.deciding.figures import expected_figures, shares_of
from dshift.deciding.rules import Decision
from dshift.errors import InputError
from dshift.io.columns.checked import WATCHED, checked_cells
from dshift.io.columns.schema import Feature
from dshift.io.rows import Block
from dshift.io.storage.model_file import FittedModel
from dshift.io.table import Table
from dshift.monitoring.faults import Finding, findings_of
from dshift.monitoring.reference import Summary
from dshift.pipeline.predictor import Predictor
from dshift.selection.target_error import TargetError

LEAST_ROWS = 30
MOST_COLUMNS_LISTED = 25


def without_sample(model: FittedModel, result: dict[str, Any], table: Table) -> dict[str, Any] | None:
    """The answer for a batch that needs no reading: one with no rows, or without a column that the model reads."""
    missing = model.schema.missing_from(table) if table.rows else []
    if missing:
        columns = [
            {"name": name, "status": "broken", "fault": "missing", "what": f"`{name}` is missing", "severity": None}
            for name in missing
        ]
        error = result["target_error"] | {"high": 1.0, "note": "This batch cannot be labelled."}
        return _answer("broken", table.rows, error, columns, [], [])
    return None if table.rows else _too_few(result, 0)


def _too_few(result: dict[str, Any], rows: int) -> dict[str, Any]:
    note = (
        f"The batch has {rows} rows, and a check needs {LEAST_ROWS}. Nothing was checked, and the error is the "
        "model's own."
    )
    return _answer("ok", rows, result["target_error"], [], [], [note]) | {"checked": False}


def _answer(
    status: str,
    rows: int,
    error: dict[str, Any],
    columns: list[dict[str, Any]],
    classes: list[dict[str, Any]],
    notes: list[str],
) -> dict[str, Any]:
    summary = {"status": status, "checked": True, "rows": rows, "target_error": error}
    return summary | {
        "columns": columns[:MOST_COLUMNS_LISTED],
        "classes": classes,
        "notes": notes,
        "shares": [],
        "expected": [],
    }


def check(
    predictor: Predictor,
    result: dict[str, Any],
    table: Table,
    sample: Block,
    realigned_model: FittedModel | None = None,
    decision: Decision | None = None,
) -> dict[str, Any]:
    """The columns are judged as they came, against the stored model. The error is that of the model that labels."""
    if table.rows < LEAST_ROWS:
        return _too_few(result, table.rows)
    model, notes = predictor.model, predictor.model.schema.notices(table)
    findings = _findings(model, sample, model.schema.done_without(table))
    status = "ok" if not findings else findings[0].status
    used = realigned_model or model
    keys = predictor.keys_for(table, sample.domains, len(sample)) if used is model else sample.domains
    rows_for = partial(used.schema.take, sample.numbers, sample.texts)
    expected, strangers, proba = outlook_of(used.classifier, rows_for, keys, table.rows, unchanged=not findings)
    codes = (decision or (used.basis.decision() if used.basis else Decision()))(proba)
    shares = np.bincount(codes, minlength=len(used.classes)) / len(codes)
    error = asdict(expected)
    if model.reference.basis == "moments":
        notes.append(
            "This model is from release 0.1, or of listed candidates from before 0.4. It keeps only each column's mean "
            "and deviation, so its limits are general ones. Select again for more."
        )
    if strangers and used.classifier.can_adapt:
        notes.append(
            f"{strangers:.0%} of the rows are of a domain that the model was not adapted to, and are labelled "
            "unadapted. --realign would adapt to them."
        )
    if strangers > 0.25 and _is_adapted(used):  # its target needed adapting, and these rows get none
        status = "drifted" if status == "ok" else status
        error |= {"high": max(error["high"], strangers * (1 - 1 / len(used.classes)))}
    if status == "ok" and error["low"] > result["target_error"]["high"]:
        status = "drifted"
        notes.append(
            "No one column has moved far, but the estimated error is above the range that the model came with."
        )
    if status == "broken":
        # A model is often surest of broken rows. Its usual error, and the rows that changed class, are a better guess.
        sizes = np.array([line["source_rows"] for line in result["classes"]])
        guess = min(1.0, result["target_error"]["estimate"] + float(np.abs(shares - sizes / sizes.sum()).sum()) / 2)
        note = "The batch is broken, so this is only a guess."
        error = asdict(
            TargetError(max(error["estimate"], guess), result["target_error"]["low"], 1.0, "assumption", note)
        )
    classes = [
        {"label": label, "share": float(share)} for label, share in zip(model.classes.values, shares, strict=True)
    ]
    spread = used.basis.share_spread if used.basis else UNCHECKED_SHARE_SPREAD
    return _answer(status, table.rows, error, [asdict(finding) for finding in findings], classes, notes) | {
        "shares": shares_of(used.classes.values, proba, 1.0 if status == "broken" else spread),
        "expected": expected_figures(used.classes.values, proba, codes),
    }


def _is_adapted(model: FittedModel) -> bool:
    return any(adapter.adapts for adapter in model.classifier.adapters)


def _summary(model: FittedModel, sample: Block) -> Summary:
    rows_for, reference = partial(model.schema.take, sample.numbers, sample.texts), model.reference
    return Summary.of(checked_cells(model.schema, reference.names, rows_for, len(sample)), reference.code_counts)


def _findings(model: FittedModel, sample: Block, absent: Collection[str] = ()) -> list[Finding]:
    """A column that the model does without, since it is `absent`, is no fault."""
    features = {name: model.schema.by_name[name] for name in model.reference.names}
    categories = [feature.categories for feature in features.values()]
    findings = findings_of(_summary(model, sample), model.reference, _is_adapted(model), categories)
    return [_reworded(finding, features[finding.name]) for finding in findings if finding.name not in absent]


def _reworded(finding: Finding, feature: Feature) -> Finding:
    """A finding names the column, and says what was watched if that is a text or a picture."""
    what = finding.what
    if feature.kind in WATCHED:
        subject = f"`{feature.column}`" + ("" if finding.fault == "blank" else f"'s {WATCHED[feature.kind]}")
        what = subject + what.removeprefix(f"`{feature.name}`")
    return replace(finding, name=feature.column, what=what)


def refuse_to_realign(model: FittedModel) -> None:
    if not model.classifier.can_adapt:
        raise InputError(
            "This model is a plain k-NN vote, which is never adapted: it is from a named rule, a fixed --k or an "
            "earlier release. Leave out --realign, or select again."
        )


def realign(model: FittedModel, sample: Block, rows: int) -> FittedModel:
    """A batch that is too small to judge leaves the model as it is. A broken one never becomes the usual."""
    if rows < LEAST_ROWS:
        return model
    rows_for = partial(model.schema.take, sample.numbers, sample.texts)
    classifier = realigned(model.classifier, rows_for, sample.domains, rows)
    outlook = outlook_of(classifier, rows_for, sample.domains, rows, unchanged=False)
    basis = Basis(outlook.proba.astype(np.float32), inflation_of(outlook.error, outlook.proba))
    if model.basis:
        basis = replace(basis, rule=model.basis.rule, share_spread=model.basis.share_spread)
    changed = replace(model, classifier=classifier, basis=basis)
    if any(finding.status == "broken" for finding in _findings(model, sample)):
        return changed
    return replace(changed, reference=replace(model.reference, target=_summary(model, sample)))
