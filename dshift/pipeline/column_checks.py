"""The faults of a sample's columns, under the names that the user knows. A batch and a target are checked alike."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dshift.arrays import Array
from dshift.io.columns.checked import WATCHED, checked_cells
from dshift.io.columns.schema import Feature, Schema
from dshift.io.rows import Block
from dshift.kinds.text.familiarity import is_unfamiliar
from dshift.monitoring.faults import ODDS, excess
from dshift.monitoring.findings import BREAKS, Finding, findings_of, status_of
from dshift.monitoring.reference import Reference
from dshift.pipeline.usual import large_domains

USUALLY_UNFAMILIAR = 0.05  # of a sound batch's texts, at most
READ_TEXTS = 2000


def column_findings(
    schema: Schema,
    reference: Reference,
    block: Block,
    domain_names: Mapping[int, str],
    vouched: bool,
    missing: Collection[str] = (),
) -> list[Finding]:
    """The worst of each column and fault. Those that are `missing` were read as blank."""
    features = {name: schema.by_name[name] for name in reference.names}
    cells = checked_cells(schema, reference.names, partial(schema.take, block.numbers, block.texts), len(block))
    keys = block.domains if len(domain_names) > 1 else None
    domains = {} if keys is None else {domain_names[keys[rows[0]]]: rows for rows in large_domains(block)}
    findings = findings_of(cells, domains, reference, [feature.categories for feature in features.values()], vouched)
    worst = dict[tuple[str, str], Finding]()
    for finding in (_reworded(finding, features[finding.name], missing) for finding in findings):
        worst.setdefault((finding.name, finding.fault), finding)
    return [*worst.values(), *([] if vouched else _unfamiliar(reference, block))]


def _reworded(finding: Finding, feature: Feature, missing: Collection[str]) -> Finding:
    """A finding names the column, and says what was watched if that is a text or a picture."""
    if absent := [name for name in feature.inputs if name in missing]:
        return replace(finding, name=absent[0], fault="missing", what=f"`{absent[0]}` is missing", domains=())
    what = finding.what
    if feature.kind in WATCHED:
        subject = f"`{feature.column}`" + ("" if finding.fault == "blank" else f"'s {WATCHED[feature.kind]}")
        what = subject + what.removeprefix(f"`{feature.name}`")
    return replace(finding, name=feature.column, what=what)


def _unfamiliar(reference: Reference, block: Block) -> list[Finding]:
    findings = []
    for name, usual in reference.words.items():
        flags = is_unfamiliar(block.texts[name][:READ_TEXTS], *usual)
        if share := excess(flags.mean(), USUALLY_UNFAMILIAR, len(flags), ODDS):
            harm = share * float(reference.reliance[reference.names.index(name)])
            what = f"`{name}` has few of the source's words in {flags.mean():.0%} of rows"
            findings.append(Finding(name, status_of(harm), "recoded", what, harm / BREAKS))
    return findings


def error_if_broken(usual_error: float, predicted_shares: Array, usual_shares: Array) -> float:
    """A model is often surest of broken rows. Its usual error, and the rows that changed class, are a better guess."""
    return min(1.0, usual_error + float(np.abs(predicted_shares - usual_shares).sum()) / 2)
