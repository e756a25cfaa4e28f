"""`check` and `realign`, which are done on a sample of the batch."""

from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from dshift.adapting.steps import LEAVE_ALONE
from dshift.adapting.tonight import error_tonight, realigned
from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.checked_columns import checked_columns, from_moments
from dshift.io.model_file import LearnedModel, SavedModel
from dshift.io.schema import GENES, Encoded
from dshift.io.table import Batch, Table
from dshift.monitoring.faults import Finding, findings_of
from dshift.monitoring.reference import Summary
from dshift.pipeline.predictor import LearnedPredictor, VotingPredictor
from dshift.pipeline.rows import Block
from dshift.selection.target_error import TargetError

LEAST_ROWS = 30
MOST_COLUMNS_LISTED = 25


def without_sample(model: SavedModel | LearnedModel, result: dict[str, Any], table: Table) -> dict[str, Any] | None:
    """The answer for a batch that needs no reading: one with no rows, or without a column that the model reads."""
    as_genes = [f.name for f in model.schema.features if f.genes or (table.partial_overlap and f.kind == "number")]
    missing = [f.name for f in model.schema.features if f.name not in as_genes and not table.find(f.name)]
    if table.rows and as_genes and not missing:
        try:
            model.schema.gene_notices(table)
        except InputError:
            missing = [GENES]
    if table.rows and missing:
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
    found = {"status": status, "checked": True, "rows": rows, "target_error": error}
    return found | {"columns": columns[:MOST_COLUMNS_LISTED], "classes": classes, "notes": notes}


def check(
    predictor: VotingPredictor | LearnedPredictor,
    result: dict[str, Any],
    table: Table,
    sample: Block,
    realigned_model: LearnedModel | None = None,
) -> dict[str, Any]:
    """The columns are judged as they came, against the stored model. The error is that of the model that labels."""
    if table.rows < LEAST_ROWS:
        return _too_few(result, table.rows)
    model, notes = predictor.model, predictor.model.schema.gene_notices(table)
    findings = _findings(model, sample)
    status = "ok" if not findings else findings[0].status
    if isinstance(predictor, LearnedPredictor):
        used = realigned_model or predictor.model
        keys = predictor.keys_for(table, sample.domains, len(sample)) if used is model else sample.domains
        rows_for = partial(used.schema.take, sample.numbers, sample.texts)
        found, shares, strangers = error_tonight(used.classifier, rows_for, keys, table.rows, unchanged=not findings)
        error = asdict(found)
        if strangers:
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
    else:
        error, shares = _by_votes(predictor, result, table, sample)
        notes.append(
            "This model is from release 0.1, or of given candidates. It keeps only each column's mean and deviation, "
            "so "
            "its limits are general ones, and its error estimate is unchecked. Select again with the default "
            "candidates for more."
        )
    if status == "broken":
        # A model is often surest of broken rows. Its usual error, and the rows that changed class, are a better guess.
        sizes = np.array([own["source_rows"] for own in result["classes"]])
        guess = min(1.0, result["target_error"]["estimate"] + float(np.abs(shares - sizes / sizes.sum()).sum()) / 2)
        note = "The batch is broken, so this is only a guess."
        error = asdict(
            TargetError(max(error["estimate"], guess), result["target_error"]["low"], 1.0, "assumption", note)
        )
    classes = [
        {"label": label, "share": float(share)} for label, share in zip(model.classes.values, shares, strict=True)
    ]
    return _answer(status, table.rows, error, [asdict(finding) for finding in findings], classes, notes)


def _is_adapted(model: SavedModel | LearnedModel) -> bool:
    sides = model.classifier.sides if isinstance(model, LearnedModel) else ()
    return any(side.corrections or side.adaptations[0].way != LEAVE_ALONE for side in sides)


def _findings(model: SavedModel | LearnedModel, sample: Block) -> list[Finding]:
    schema = model.schema.compacted()
    names, places, code_counts = checked_columns(schema)
    reference = from_moments(model.schema) if isinstance(model, SavedModel) else model.reference
    found = Summary.of(sample.numbers[:, places], code_counts)
    return findings_of(found, reference, _is_adapted(model), [schema.by_name[name].categories for name in names])


def _by_votes(
    predictor: VotingPredictor, result: dict[str, Any], table: Table, sample: Block
) -> tuple[dict[str, Any], Array]:
    """One less the mean confidence, with rows far from the source counted as guesses; and the predicted shares."""
    schema, sample = predictor.model.schema, sample.take(slice(1000))
    numbers = schema.layout([feature.name for feature in schema.features]).fill(sample.numbers)
    encoded = Encoded(Batch(0, numbers, {}), numbers, sample.texts, Counter(), Counter())
    found = list(predictor.predictions(table, encoded))
    classes, stored = len(predictor.model.classes), result["target_error"]
    error = 1 - float(np.concatenate([np.where(own.supported, own.confidence, 1 / classes) for own in found]).mean())
    reach = max(0.1, (stored["high"] - stored["low"]) / 2)
    note = "Not checked: this is one less the vote's confidence on this batch."
    shares = np.bincount(np.concatenate([own.codes for own in found]), minlength=classes) / len(sample)
    return asdict(TargetError(error, max(0.0, error - reach), min(1.0, error + reach), "assumption", note)), shares


def refuse_to_realign(model: SavedModel | LearnedModel) -> LearnedModel:
    if not isinstance(model, LearnedModel):
        raise InputError(
            "This model is from release 0.1, or of given candidates, and has no stand-ins to validate a realignment "
            "on. Leave out --realign, or select again with the default candidates."
        )
    return model


def realign(model: LearnedModel, sample: Block, rows: int) -> LearnedModel:
    """A batch that is too small to judge leaves the model as it is. A broken one never becomes the usual."""
    if rows < LEAST_ROWS:
        return model
    rows_for = partial(model.schema.take, sample.numbers, sample.texts)
    changed = replace(model, classifier=realigned(model.classifier, rows_for, sample.domains, rows))
    if any(finding.status == "broken" for finding in _findings(model, sample)):
        return changed
    _, places, code_counts = checked_columns(model.schema)
    return replace(
        changed, reference=replace(model.reference, target=Summary.of(sample.numbers[:, places], code_counts))
    )
