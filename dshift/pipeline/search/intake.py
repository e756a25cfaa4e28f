"""A search's features and classes, from profiles of the source and of the target's labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.errors import InputError, listing
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.side_columns import domain_column
from dshift.io.table import ASKED
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.columns import Features, features_of
from dshift.pipeline.reading.single_cell import describe_genes, fit_gene_axes
from dshift.pipeline.rows import Rows
from dshift.pipeline.search.request import Request


@dataclass(frozen=True)
class Intake:
    features: Features
    tables: dict[str, Rows]
    classes: Classes
    class_sizes: list[int]  # in the source
    notices: list[str]
    genes: dict[str, Any] | None  # what was made of them


def take_in(executor: Executor, request: Request, load: int, work: Location) -> Intake:
    wanted = request.wanted()
    source, seed, label = request.source, request.settings.seed, wanted.label or ""
    profile, parts = survey.profiled(executor, source, wanted, load, work / "profile")
    counts = survey.label_counts(source, label, profile)
    classes, notices = Classes.of(counts, source.typed), survey.label_notices(source, counts)
    if len(classes) < 2:
        raise InputError(
            f"The label {label!r} of {source.name} has only one class, {next(iter(counts))!r}. Two or more are needed."
        )
    if lone := [value for value, count in counts.items() if count == 1]:
        notices.append(
            f"The classes {listing(lone)} have one source row each. Remove any that is a slip or a totals row."
        )
    tables = {}
    if labeled := request.tables.get("labeled"):
        own = replace(wanted, label=labeled.require(label, "the label"), columns=[], categorical=[])
        own_profile, own_parts = survey.profiled(executor, labeled, own, load, work / "labeled-profile")
        own_counts = survey.label_counts(labeled, own.label or "", own_profile)
        classes, new = survey.with_target_classes(classes, labeled, own_counts)
        notices += new + survey.label_notices(labeled, own_counts)
        if labeled.find(ASKED):
            notices.append(
                "The target's labels were chosen by `ask`. They are no random sample, so target_error is biased, "
                "most likely upward."
            )
        tables["labeled"] = Rows(
            labeled,
            own_parts,
            own_profile.rows,
            seed,
            own.label,
            classes,
            domain=domain_column(labeled, request.settings.domain),
        )
    if target := request.tables.get("target"):
        survey.refuse_empty(target)
        tables["target"] = replace(
            Rows.unlabeled(target, load, seed), domain=domain_column(target, request.settings.domain)
        )
    tables["source"] = Rows(
        source, parts, profile.rows, seed, label, classes, None, wanted.weight, wanted.domain, wanted.time
    )
    sizes = np.bincount(classes.code_of(list(counts)), list(counts.values()), len(classes)).astype(int).tolist()
    axes, described = None, None
    if wanted.genes:
        axes = fit_gene_axes(executor, tables["source"], wanted.genes, sizes, work / "genes")
        described = describe_genes(request.tables, wanted.genes, axes)
    features = features_of(source, wanted, profile, request.settings, axes=axes)
    return Intake(features, tables, classes, sizes, features.notices + notices, described)
