"""`reweight` from end to end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dshift.errors import InputError
from dshift.io.columns.classes import Classes
from dshift.io.columns.schema import Schema
from dshift.io.location import Location
from dshift.io.rows import Rows
from dshift.io.storage import model_file, outputs, overwriting, run_folder
from dshift.io.storage.run_folder import RunFolder
from dshift.io.table import Table
from dshift.pipeline.execution.attempt import do_once, refuse_changed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.predictor import ModelOnStorage
from dshift.pipeline.ratio import WEIGHTS, RatioSpace, weigh_source
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.columns import Wanted, features_of, wanted_columns
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.settings import Settings, fingerprint_of, versions

NO_TARGET = "The ratio needs a sample of the target."


def reweight(
    source: Table,
    target: Table,
    settings: Settings,
    discrete: Sequence[str],
    under: Location | None,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
) -> dict[str, Any]:
    """`under` is the folder of a model in whose φ̂ the ratio is estimated."""
    if discrete and under:
        raise InputError("--discrete and --run each say where to estimate the ratio. Give one of them.")
    survey.refuse_empty(source)
    survey.refuse_empty(target, NO_TARGET)
    # The ratio is estimated in the columns as they are, so no map is learned from them.
    wanted, space = wanted_columns(source, [target], replace(settings, rule="source-margin")), None
    if discrete or under:
        space = (
            RatioSpace(model_file.load_model(under).schema, model=ModelOnStorage(under, options.memory()))
            if under
            else RatioSpace(Schema(()), discrete)
        )
        if wanted.label in space.spellings(source):
            raise InputError(
                f"--discrete {wanted.label!r} is the label, which is never read from the target. Name other columns."
            )
        space.spellings(target)
        wanted = replace(wanted, columns=[], categorical=[])
    marks = [(table.fingerprint(), table.reading) for table in (source, target)]
    fingerprint = fingerprint_of("reweight", marks, settings.marks(), list(discrete), under and under.name)
    inputs = [*source.locations, *target.locations]
    run.refuse_other_work(fingerprint, overwrite, inputs)
    overwriting.refuse_inputs(run.location / WEIGHTS, inputs)
    if (run.intact_result() or {}).get("kind") != "reweight":  # else they are that run's, for --overwrite to replace
        overwriting.refuse_to_replace(run.location / WEIGHTS, outputs.has_our_form)

    def finished() -> dict[str, Any] | None:
        lost = outputs.damaged(run.location / WEIGHTS) if overwrite else not (run.location / WEIGHTS).exists()
        return None if lost else run.result_of(fingerprint)

    def work(executor: Executor, folder: Location) -> dict[str, Any]:
        tables = staged(executor, source, folder / "source"), staged(executor, target, folder / "target")
        result = {"format": run_folder.FORMAT, "kind": "reweight", "fingerprint": fingerprint}
        result |= _weigh(executor, *tables, wanted, space, settings, folder)
        result["settings"] = {"discrete": list(discrete), "seed": settings.seed}
        result |= {"versions": versions(), "timings": executor.finish()["timings"]}
        refuse_changed([source, target])
        run.refuse_other_work(fingerprint, overwrite, inputs)  # another job may have finished here meanwhile
        run.commit_with(result, folder / WEIGHTS, run.location / WEIGHTS)
        return result

    cells = (source.rows + target.rows) * max(len(wanted.columns), 2)
    return do_once(work, finished, run, fingerprint, [source, target], options, cells)


def _weigh(
    executor: Executor,
    source: Table,
    target: Table,
    wanted: Wanted,
    space: RatioSpace | None,
    settings: Settings,
    work: Location,
) -> dict[str, Any]:
    """With no `space`, the ratio is estimated in every usable column."""
    survey.refuse_empty(target, NO_TARGET)
    profile, parts = survey.profiled(executor, source, wanted, len(wanted.columns), work / "profile")
    classes = Classes.of(survey.label_counts(source, wanted.label, profile), source.typed) if wanted.label else None
    notices = []
    if space is None:
        features = features_of(source, wanted, profile, settings)
        space, notices = RatioSpace(features.schema), features.notices
    rows = Rows(source, parts, profile.rows, settings.seed, wanted.label, classes)
    diagnostics = weigh_source(executor, rows, target, space, work)
    return diagnostics | {"warnings": diagnostics["warnings"] + notices}
