"""`reweight` from end to end."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dshift.errors import InputError
from dshift.io import run_folder
from dshift.io.classes import Classes
from dshift.io.model_file import SavedModel
from dshift.io.run_folder import RunFolder
from dshift.io.schema import Schema
from dshift.io.table import Table
from dshift.pipeline import survey
from dshift.pipeline.attempt import attempt
from dshift.pipeline.cluster_options import ClusterOptions
from dshift.pipeline.columns import features_of, wanted_columns
from dshift.pipeline.executor import executor_for
from dshift.pipeline.reweighting import Space, weigh_source
from dshift.pipeline.rows import Rows
from dshift.pipeline.settings import Settings, fingerprint_of, versions
from dshift.pipeline.staging import staged

log = logging.getLogger("dshift")


def reweight(
    source: Table,
    target: Table,
    settings: Settings,
    discrete: Sequence[str],
    under: tuple[str, SavedModel] | None,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
) -> dict[str, Any]:
    """`under` is the fingerprint and the model of a run in whose φ̂ the ratio is estimated."""
    if discrete and under:
        raise InputError("--discrete and --run each say where to estimate the ratio. Give one of them.")
    survey.refuse_empty(source)
    survey.refuse_empty(target, "The ratio needs a sample of the target.")
    wanted, space = wanted_columns(source, [target], settings), None
    if discrete or under:
        fitted = under[1].members[0].map if under else None
        space = Space(under[1].schema.only(fitted.inputs) if under and fitted else Schema(()), discrete, fitted)
        if wanted.label in space.spellings(source):
            raise InputError(
                f"--discrete {wanted.label!r} is the label, which is never read from the target. Name other columns."
            )
        space.spellings(target)
        wanted = replace(wanted, columns=[], categorical=[])
    marks = [(table.fingerprint(), table.reading) for table in (source, target)]
    fingerprint = fingerprint_of("reweight", marks, settings, list(discrete), under and under[0])
    out = run.location / "weights.parquet"
    if (found := run.finished(fingerprint, overwrite)) is not None and out.exists():
        log.info("%s is finished already", run.location)
        return found
    cells = (source.rows + target.rows) * max(len(wanted.columns), 2)
    with (
        executor_for(options, cells) as executor,
        attempt(run, fingerprint, executor, [source.location, target.location]) as work,
    ):
        source, target = staged(executor, source, work / "source"), staged(executor, target, work / "target")
        survey.refuse_empty(target, "The ratio needs a sample of the target.")
        profile, parts = survey.profiled(executor, source, wanted, len(wanted.columns), work / "profile")
        classes = Classes.of(survey.label_counts(source, wanted.label, profile), source.typed) if wanted.label else None
        notices = []
        if space is None:
            features = features_of(source, wanted, profile, settings)
            space, notices = Space(features.schema), features.notices
        rows = Rows(source, parts, profile.rows, settings.seed, wanted.label, classes)
        found = weigh_source(executor, rows, target, space, work, work / "weights.parquet")
        found = {"format": run_folder.FORMAT, "kind": "reweight", "fingerprint": fingerprint, **found}
        found |= {
            "warnings": found["warnings"] + notices,
            "settings": {"discrete": list(discrete), "seed": settings.seed},
        }
        found |= {"versions": versions(), "timings": executor.timings}
        run.finished(fingerprint, overwrite)
        run.commit_with(found, work / "weights.parquet", out)
    return found
