"""`ingest`: a dataset made once, resumed if cut short, and replaced only on request."""

import logging
from collections.abc import Mapping

from dshift.errors import InputError, StorageError
from dshift.io import dataset
from dshift.io.location import Location
from dshift.io.run_folder import FINGERPRINT, RunFolder
from dshift.io.table import Table
from dshift.pipeline.attempt import attempt
from dshift.pipeline.cluster_options import ClusterOptions
from dshift.pipeline.copying import copy_table
from dshift.pipeline.executor import executor_for
from dshift.pipeline.settings import fingerprint_of
from dshift.pipeline.staging import staged

log = logging.getLogger("dshift")


def ingest(
    table: Table,
    out: Location,
    label: str | None,
    embeddings: Mapping[str, Table],
    overwrite: bool,
    options: ClusterOptions,
) -> None:
    label = table.require(label, "the label") if label else None
    for name in embeddings:
        if table.find(name):
            raise InputError(f"--embedding {name!r} has the name of a column of {table.name}. Call it something else.")
    extras = {name: other.fingerprint() for name, other in embeddings.items()}
    generation = fingerprint_of("ingest", table.fingerprint(), table.reading, label, extras)
    present = dataset.read_manifest(out)
    if present and present.generation == generation and not (overwrite and _damaged(out)):
        log.info("%s is finished already", out)
        return
    if present and not overwrite:
        raise InputError(f"{out} holds a dataset of other inputs. Choose another path, or replace it with --overwrite.")
    if _holds_something_else(out):
        raise InputError(f"{out} exists and is no dshift dataset. Choose another path.")
    inputs = [source.location for source in (table, *embeddings.values())]
    try:
        with (
            executor_for(options, table.rows * len(table.types)) as executor,
            attempt(RunFolder(out), generation, executor, inputs) as work,
        ):
            table = staged(executor, table, work / "input")
            embeddings = {
                name: staged(executor, other, work / f"embedding{i}")
                for i, (name, other) in enumerate(embeddings.items())
            }
            try:
                copy_table(executor, table, out, label, embeddings, generation, work)
            except InputError:
                if present == dataset.read_manifest(out):
                    (out / generation).remove()
                raise
    except (OSError, InputError):
        if present == dataset.read_manifest(out):  # or another copy of this job has finished, and tidied up
            raise
    if present and present.generation != generation:
        (out / present.generation).remove()


def _holds_something_else(out: Location) -> bool:
    if not out.is_folder():
        return out.exists()
    names = [child.name for child in out.children()]
    unfinished = all(name == "work" or name.endswith(".tmp") or FINGERPRINT.fullmatch(name) for name in names)
    return not unfinished and dataset.read_manifest(out) is None


def _damaged(out: Location) -> bool:
    try:
        table = dataset.open_zarr(out)
        numbers = [name for name in table.types if table.holds_numbers(name)]
        for _ in table.batches(0, table.rows, 2**14, numbers, [*set(table.types) - set(numbers), *table.embeddings]):
            pass
    except StorageError:
        return True
    return False
