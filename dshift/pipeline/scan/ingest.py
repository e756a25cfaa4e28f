"""The `ingest` command, which copies a table into a zarr dataset that later runs read quickly.

A dataset's arrays lie in a subfolder, its *generation*, which is named by the fingerprint of the inputs. The manifest
that points to it is committed last. So the same inputs are copied only once, a copy that was cut short resumes, and a
dataset that is being replaced stays readable until its successor is whole.
"""

import logging
from collections.abc import Mapping

from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store.runs import FINGERPRINT, RunFolder
from dshift.data.tables import datasets
from dshift.data.tables.table import Table
from dshift.errors import DamagedError, InputError
from dshift.pipeline.scan.copier import copy_table
from dshift.pipeline.scan.staging import stage_table
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import fingerprint_of

log = logging.getLogger("dshift")

VERIFIED_BATCH_ROWS = 2**14


def ingest(
    table: Table,
    out: Location,
    label: str | None,
    embeddings: Mapping[str, Table],
    overwrite: bool,
    options: ClusterOptions,
) -> None:
    """Copy a table into a dataset, unless that dataset is there already.

    Args:
        table: The table to copy.
        out: The dataset's folder.
        label: The label's column, if any.
        embeddings: Further tables of numbers with the same rows, each to be stored as an embedding of this name.
        overwrite: Whether to replace a dataset that is of other inputs, or is damaged.
        options: The workers to copy it on.
    """
    label = table.require(label, "the label") if label else None
    for name in embeddings:
        if table.find(name):
            raise InputError(f"--embedding {name!r} has the name of a column of {table.name}. Call it something else.")
    inputs = [table, *embeddings.values()]
    for given in inputs:
        for notice in given.notices:
            log.warning("%s", notice)
    overwriting.refuse_to_overwrite_inputs(out, (location for given in inputs for location in given.locations), "path")

    embedding_fingerprints = {name: embedding.fingerprint() for name, embedding in embeddings.items()}
    generation = fingerprint_of("ingest", table.fingerprint(), table.read_options, label, embedding_fingerprints)
    existing = datasets.read_manifest(out)
    legacy = table.legacy_fingerprint()
    if existing and legacy and not overwrite:  # what release 0.5 finished stays finished
        legacy_generation = fingerprint_of("ingest", legacy, table.read_options, label, embedding_fingerprints)
        if existing.generation == legacy_generation:
            generation = legacy_generation
    old_generation = existing.generation if existing and existing.generation != generation else None
    if old_generation and not overwrite:
        raise InputError(f"{out} holds a dataset of other inputs. Choose another path, or replace it with --overwrite.")
    if _holds_something_else(out):
        raise InputError(f"{out} exists and is no dshift dataset. Choose another path.")

    def finished() -> str | None:
        """Return the generation if it has been committed, and need not be written again."""
        committed = datasets.read_manifest(out)
        if not committed or committed.generation != generation:
            return None
        return None if overwrite and _is_damaged(out) else generation

    def work(executor: Executor, folder: Location) -> str:
        """Write the arrays, commit their manifest, and return the generation."""
        staged_table = stage_table(executor, table, folder / "input")
        staged_embeddings = {
            name: stage_table(executor, embedding, folder / f"embedding{i}")
            for i, (name, embedding) in enumerate(embeddings.items())
        }
        try:
            manifest = copy_table(executor, staged_table, out, label, staged_embeddings, generation, folder)
            refuse_changed_inputs(inputs)
            datasets.commit(out, manifest)
        except Exception as error:
            cannot_resume = isinstance(error, InputError) or any(given.has_changed() for given in inputs)
            # If the manifest has changed, another copy of this job may have committed these very arrays.
            if cannot_resume and existing == datasets.read_manifest(out):
                (out / generation).remove()
            raise
        return generation

    run_once(work, finished, RunFolder(out), generation, inputs, options, cells=table.rows * len(table.types))
    if old_generation:
        (out / old_generation).remove()


def _holds_something_else(out: Location) -> bool:
    """Return whether the path holds anything but a dataset, or what an unfinished `ingest` left."""
    if not out.is_folder():
        return out.exists()
    names = [child.name for child in out.children()]
    is_unfinished = all(name == "work" or name.endswith(".tmp") or FINGERPRINT.fullmatch(name) for name in names)
    return not is_unfinished and datasets.read_manifest(out) is None


def _is_damaged(out: Location) -> bool:
    """Read the whole dataset, and return whether any of it is missing or corrupt."""
    try:
        table = datasets.open_zarr(out)
        numbers = [name for name in table.types if table.holds_numbers(name)]
        others = [*(set(table.types) - set(numbers)), *table.embeddings]
        for _ in table.batches(0, table.rows, VERIFIED_BATCH_ROWS, numbers, others):
            pass
    except DamagedError:
        return True
    return False
