"""`reweight` from end to end: importance weighting and rejection sampling, to correct covariate shift.

The steps are to estimate the density ratio p_target / p_source, to give every source row that ratio as its weight, to
accept rows in proportion to their weights, and to report how well that worked. `select --reweight` takes the same
steps, through `weigh_source`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dshift.data.features.labels import Classes
from dshift.data.features.rows import ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store import models, outputs, runs
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.errors import InputError, quoted_list
from dshift.methods.density_ratio import DISJOINT_MASS, MAX_UNSUPPORTED_MASS, RatioSummary, cross_fitting_folds
from dshift.methods.rejection_sampling import SamplingTotals, rejection_sample
from dshift.methods.total_variation import histogram_total_variation
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.ratio_estimation import FittedRatio, RatioSpace, most_shifted_columns, submit_ratio_estimation
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.columns import WantedColumns, wanted_columns
from dshift.pipeline.scan.features import choose_features
from dshift.pipeline.scan.sampler import Samples
from dshift.pipeline.scan.staging import stage_table
from dshift.results.weighting import Clipping, ReweightResult, ReweightSettings, SampledClass, Weighting
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import TaskOutput, own_side_file
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of, package_versions

WEIGHTS_FILE = "weights.parquet"
WEIGHTS_SUFFIX = ".parquet"  # of the side files that hold weights
WEIGHTS_SCHEMA = pa.schema({"weight": pa.float64(), "accepted": pa.bool_()})
ROWS_PER_EFFECTIVE_ROW = 100  # with more than this, the weights are warned of as too uneven
USE_SELECT = "Reweighting assumes that the source covers the target; `dshift select` seeks a map under which it does."
NO_TARGET = "The ratio needs a sample of the target."


def reweight(
    source: Table,
    target: Table,
    settings: Settings,
    discrete: Sequence[str],
    model_folder: Location | None,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
) -> ReweightResult:
    """Write a weight and an accept flag for every source row into a run's folder, unless that is done already.

    Args:
        source: The rows to weight.
        target: Unlabelled rows of the population to match.
        settings: The label, the seed, and which columns to read.
        discrete: Columns in whose cells the ratio is counted. With none, a classifier estimates it.
        model_folder: The folder of a model in whose φ̂ the ratio is estimated, if any.
        run: The folder to write to.
        options: Where the tasks run.
        overwrite: Whether to replace a finished run of other inputs or settings.
    """
    # Refuse bad input, and settle the space in which the ratio is estimated.
    if discrete and model_folder:
        raise InputError("--discrete and --run each say where to estimate the ratio. Give one of them.")
    survey.refuse_empty(source)
    survey.refuse_empty(target, NO_TARGET)
    # The ratio is estimated in the columns as they are, so no map is learned from them.
    wanted = wanted_columns(source, [target], replace(settings, rule="source-margin"))
    space = _requested_space(discrete, model_folder, options)
    if space is not None:
        _refuse_discrete_columns(space, source, target, wanted.label)
        wanted = replace(wanted, to_profile=[], categorical=[])

    # Identify the job, and refuse a folder that holds anything else.
    model_name = model_folder.name if model_folder else None
    option_keys = (settings.fingerprint_fields(), list(discrete), model_name)
    fingerprint = _job_fingerprint([source, target], option_keys, run, overwrite)
    inputs = [*source.locations, *target.locations]
    _refuse_output(run, fingerprint, overwrite, inputs)

    def weigh_and_commit(executor: Executor, work: Location) -> ReweightResult:
        """Weigh the source, and move the weights and the result into the run's folder."""
        staged_source = stage_table(executor, source, work / "source")
        staged_target = stage_table(executor, target, work / "target")
        weighting, weights = _profile_and_weigh(executor, staged_source, staged_target, wanted, space, settings, work)
        result = ReweightResult(
            format=runs.FORMAT,
            kind="reweight",
            fingerprint=fingerprint,
            **weighting,
            settings=ReweightSettings(discrete=list(discrete), seed=settings.seed),
            versions=package_versions(),
            timings=executor.finish().timings,
        )
        refuse_changed_inputs([source, target])
        run.refuse_other_work(fingerprint, overwrite, inputs)  # another job may have finished here meanwhile
        run.commit_with(result, weights, run.location / WEIGHTS_FILE)
        return result

    stored_result = partial(_stored_result, run, fingerprint, overwrite)
    workload = (source.rows + target.rows) * max(len(wanted.to_profile), 2)
    return run_once(weigh_and_commit, stored_result, run, fingerprint, [source, target], options, workload)


def _job_fingerprint(tables: Sequence[Table], option_keys: Sequence[object], run: RunFolder, overwrite: bool) -> str:
    """Return the fingerprint of the tables and the options. A job that release 0.5 finished keeps the one it had."""
    if not overwrite and any(table.legacy_fingerprint() for table in tables):
        legacy_keys = [(table.legacy_fingerprint() or table.fingerprint(), table.read_options) for table in tables]
        legacy = fingerprint_of("reweight", legacy_keys, *option_keys)
        if _stored_result(run, legacy, overwrite):
            return legacy
    table_keys = [(table.fingerprint(), table.read_options) for table in tables]
    return fingerprint_of("reweight", table_keys, *option_keys)


def _requested_space(
    discrete: Sequence[str], model_folder: Location | None, options: ClusterOptions
) -> RatioSpace | None:
    """Return the space in which the user asked for the ratio, or None if it is that of every usable column."""
    if model_folder:
        schema = models.load_model(model_folder).schema
        return RatioSpace(schema, model=ModelOnStorage(model_folder, options.worker_memory()))
    return RatioSpace(Schema(()), discrete) if discrete else None


def _refuse_discrete_columns(space: RatioSpace, source: Table, target: Table, label: str | None) -> None:
    """Raise an InputError if a discrete column is the label, or if either table lacks one."""
    if label in space.discrete_columns(source):
        raise InputError(f"--discrete {label!r} is the label, which is never read from the target. Name other columns.")
    space.discrete_columns(target)


def _refuse_output(run: RunFolder, fingerprint: str, overwrite: bool, inputs: Sequence[Location]) -> None:
    """Raise an InputError if the result or the weights would replace something that they may not."""
    run.refuse_other_work(fingerprint, overwrite, inputs)
    overwriting.refuse_to_overwrite_inputs(run.location / WEIGHTS_FILE, inputs)
    earlier_result = run.intact_result() or {}
    if earlier_result.get("kind") != "reweight":  # else the weights are that run's, for --overwrite to replace
        overwriting.refuse_to_replace(run.location / WEIGHTS_FILE, outputs.is_our_table)


def _stored_result(run: RunFolder, fingerprint: str, overwrite: bool) -> ReweightResult | None:
    """Return this job's result if it is finished and still has its weights. `overwrite` also verifies those."""
    weights = run.location / WEIGHTS_FILE
    are_weights_lost = outputs.is_damaged_parquet(weights) if overwrite else not weights.exists()
    if are_weights_lost:
        return None
    result = run.finished_result(fingerprint)
    return None if result is None else ReweightResult.from_dict(result)


def _profile_and_weigh(
    executor: Executor,
    source: Table,
    target: Table,
    wanted: WantedColumns,
    space: RatioSpace | None,
    settings: Settings,
    work: Location,
) -> tuple[Weighting, Location]:
    """Profile the source for its classes and, with no `space`, for its usable columns. Then weigh it."""
    survey.refuse_empty(target, NO_TARGET)  # its rows may only have been counted by staging it
    profile, parts = survey.profile_table(executor, source, wanted, len(wanted.to_profile), work / "profile")
    classes = None
    if wanted.label:
        classes = Classes.from_labels(survey.label_counts(source, wanted.label, profile), source.is_csv_text)
    notices = []
    if space is None:
        features = choose_features(source, wanted, profile, settings)
        space = RatioSpace(features.schema)
        notices = features.notices
    rows = ShuffledTable(source, parts, profile.rows, settings.seed, wanted.label, classes)
    weighting, weights = weigh_source(executor, rows, target, space, work)
    return weighting.updated(warnings=weighting["warnings"] + notices), weights


def weigh_source(
    executor: Executor, source: ShuffledTable, target: Table, space: RatioSpace, work: Location
) -> tuple[Weighting, Location]:
    """Write a weight and an accept flag for every source row to a file in `work`. Return the diagnostics, and it."""
    # Estimate the density ratio.
    source_rows = ShuffledTable.unlabeled(source.table, space.schema.batch_width, source.seed)
    target_rows = ShuffledTable.unlabeled(target, space.schema.batch_width, source.seed)
    ratio_tasks = submit_ratio_estimation(executor, source_rows, target_rows, space, work)
    _, summary = executor.result(ratio_tasks.fitted)
    if summary.unsupported_mass >= DISJOINT_MASS:
        cause = _cause_of_disjoint_supports(executor, space, ratio_tasks.samples)
        raise InputError(
            f"The supports are disjoint: {summary.unsupported_mass:.1%} of {target.name} lies where "
            f"{source.table.name} has no rows, so no weights can match them.{cause} {USE_SELECT}"
        )

    # Weigh and sample each part of the source.
    weigh_calls = {
        part.start: partial(_weigh_part, source, space, ratio_tasks.fitted, part.span)
        for part in source_rows.partitions
    }
    weighed = list(executor.submit("Weighing rows", weigh_calls, work / "parts").values())
    totals = functools.reduce(SamplingTotals.__add__, executor.results(weighed))

    # Join the parts' weights into one file.
    join_call = partial(_join_weights, weighed, source.table.rows)
    joined = executor.submit_one("Writing weights", join_call, work / "weights")
    executor.result(joined)
    return _diagnostics(summary, totals, source, ratio_tasks.warnings), joined.side_file(WEIGHTS_SUFFIX)


def _cause_of_disjoint_supports(executor: Executor, space: RatioSpace, samples: TaskOutput[Samples] | None) -> str:
    """Return the sentences that name the columns in which the domains differ most, or nothing if none can be named."""
    if space.discrete:
        return f" They differ most in {quoted_list(list(space.discrete), 5)}."
    if samples is None or space.model:
        return ""
    columns = executor.run_one("Comparing columns", partial(most_shifted_columns, space.schema, samples))
    return (
        f" They differ most in {quoted_list(columns, 5)}. If that is an id or a date, --ignore it." if columns else ""
    )


def _weigh_part(
    source: ShuffledTable, space: RatioSpace, fitted: TaskOutput[FittedRatio], span: tuple[int, int]
) -> SamplingTotals:
    """Write the clipped weights and the accept flags of a span of source rows, and return their totals."""
    ratio, summary = fitted.load()
    table = source.table
    other_columns = space.discrete_columns(table)
    if source.label_column:
        other_columns.append(source.label_column)
    batch_totals = []

    def weighed_batches() -> Iterator[pa.Table]:
        """Yield the weights of one batch at a time, so that the part is never held whole, and keep its totals."""
        for encoded in space.schema.read(table, span, other_columns):
            batch = encoded.batch
            positions = batch.start + np.arange(len(batch))
            if space.discrete:
                rows = space.cell_keys(table, batch)
            else:
                rows = space.points(encoded.numbers, encoded.texts, "source")
            unclipped_weights, bins = ratio.weights_and_bins(rows, cross_fitting_folds(positions, source.seed))
            weights = np.minimum(unclipped_weights, summary.max_weight)
            accepted = rejection_sample(weights, summary.max_weight, positions, source.seed)
            totals = SamplingTotals.of_rows(
                unclipped_weights=unclipped_weights,
                weights=weights,
                accepted=accepted,
                bins=bins,
                bin_count=len(summary.source_histogram),
                labels=source.read_labels(batch),
                class_count=len(source.classes) if source.classes else 1,
            )
            batch_totals.append(totals)
            yield pa.table([weights, accepted], schema=WEIGHTS_SCHEMA)

    start, stop = span
    outputs.write_tables(own_side_file(WEIGHTS_SUFFIX), WEIGHTS_SCHEMA, weighed_batches(), stop - start)
    return functools.reduce(SamplingTotals.__add__, batch_totals)


def _join_weights(parts: Sequence[TaskOutput[SamplingTotals]], rows: int) -> None:
    """Join the files of weights that the parts' tasks wrote into one."""
    files = [part.side_file(WEIGHTS_SUFFIX) for part in parts]
    outputs.join_parquet_files(own_side_file(WEIGHTS_SUFFIX), WEIGHTS_SCHEMA, files, rows)


def _diagnostics(
    summary: RatioSummary, totals: SamplingTotals, source: ShuffledTable, read_warnings: list[str]
) -> Weighting:
    """Return how far the weights close the shift and what they cost, with the warnings of reading and of weighting."""
    classes = []
    if source.classes:
        counts = zip(source.classes.values, *totals.class_counts.tolist(), strict=True)
        classes = [SampledClass(label=label, rows=rows, accepted=accepted) for label, rows, accepted in counts]
    weighting = Weighting(
        method=summary.method,
        weight_ratio=summary.weight_ratio,
        total_variation=histogram_total_variation(summary.source_histogram, summary.target_histogram),
        total_variation_after=histogram_total_variation(totals.accepted_histogram, summary.target_histogram),
        unsupported_mass=summary.unsupported_mass,
        effective_rows=totals.effective_sample_size,
        rows=source.table.rows,
        accepted_rows=int(totals.accepted_histogram.sum()),
        clipping=Clipping(
            at=summary.max_weight,
            rows=totals.clipped_rows,
            weight_share=totals.clipped_weight / (totals.clipped_weight + totals.weight),
            largest=totals.max_unclipped_weight,
        ),
        classes=classes,
        removed_classes=[sampled.label for sampled in classes if sampled.rows and not sampled.accepted],
    )
    return weighting.updated(warnings=read_warnings + _weighting_warnings(weighting))


def _weighting_warnings(weighting: Weighting) -> list[str]:
    """Return a warning for each way in which the weighted source fails to stand for the target."""
    warnings = []
    if weighting.unsupported_mass > MAX_UNSUPPORTED_MASS:
        warnings.append(
            f"{weighting.unsupported_mass:.1%} of the target lies outside the source's support, where the true w "
            f"is infinite. {USE_SELECT}"
        )
    if weighting.removed_classes:
        warnings.append(f"Sampling removed every row of the classes {quoted_list(weighting.removed_classes)}.")
    clipping = weighting.clipping
    if clipping.rows:
        warnings.append(
            f"{clipping.rows:,} weights were clipped to {clipping.at:.3g}, which removed "
            f"{clipping.weight_share:.1%} of the total weight."
        )
    if weighting.effective_rows < weighting.rows / ROWS_PER_EFFECTIVE_ROW:
        warnings.append(f"The weights leave only {weighting.effective_rows:,.0f} effective rows of {weighting.rows:,}.")
    return warnings
