"""One pass over each table, which deals the rows that the budget pays for into parts. Each part is a random sample."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array, groups_of
from dshift.errors import InputError
from dshift.io import records
from dshift.io.side_columns import domains_of, times_of
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.learning.workspace import Samples, Workspace
from dshift.pipeline.memory import SAMPLE_CELLS, sample_rows
from dshift.pipeline.reading import survey
from dshift.pipeline.rows import NO_WEIGHT, Block, Part, Rows

RARE_CLASS_ROWS = 100  # that the first part has of each class, if the source has them
MANY_DOMAINS_ROWS = 200_000  # of a target that has a column of domains


def sample(
    executor: Executor, space: Workspace, tables: dict[str, Rows], class_sizes: Sequence[int]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the counts of blank cells, and notices."""
    reach = class_reach(space, tables["source"].count, class_sizes)
    tasks = {
        f"{role}-{part.start}": partial(_deal, space, role, rows, part, reach)
        for role, rows in sorted(tables.items())
        for part in rows.parts
    }
    counted = dict(zip(tasks, executor.map("Sampling", tasks, space.work / "counts"), strict=True))
    starts = {role: [part.start for part in rows.parts] for role, rows in tables.items()}
    executor.one("Merging the sample", partial(_merge, space, starts, reach), space.work / "merged")
    blanks, notices = survey.cell_report(tables, counted, imputing=False)
    if "labeled" in tables and tables["labeled"].count > (used := _size(space, "labeled", tables["labeled"])):
        notices.append(f"A random {used:,} of the target's labels were used. With so many, add them to the source.")
    return blanks, notices


def class_reach(space: Workspace, rows: int, class_sizes: Sequence[int]) -> Array:
    """For each class, the rank below which its rows are in the first part. It is further for a rare class."""
    wanted = max(1, min(RARE_CLASS_ROWS, space.budget.part_rows // (4 * len(class_sizes))))
    return np.clip(
        wanted * rows / np.maximum(class_sizes, 1), space.budget.part_rows, max(rows, space.budget.part_rows)
    )


def _size(space: Workspace, role: str, rows: Rows) -> int:
    if role == "source":
        return space.budget.rows
    width = max(space.schema.batch_width, space.classes)
    if role == "target" and rows.domain:
        return max(2000, min(MANY_DOMAINS_ROWS, SAMPLE_CELLS // (2 * width)))
    return sample_rows(2 * width)


def _deal(space: Workspace, role: str, rows: Rows, part: Part, reach: Array) -> tuple[dict[str, int], dict[str, int]]:
    size, is_source = _size(space, role, rows), role == "source"
    blocks, names, are_dates = [], dict[int, str](), False
    blank, unseen = Counter[str](), Counter[str]()
    for block, encoded in rows.scan_counting(space.schema, 0, max(size, int(reach.max()) * is_source), [part]):
        blank += encoded.imputed
        unseen += encoded.unseen
        own = block.positions - encoded.batch.start
        if rows.domain:
            keys, found = domains_of(rows.table, encoded.batch, rows.domain)
            block, names = replace(block, domains=keys[own]), names | found
        if rows.time:
            times, are_dates = times_of(rows.table, encoded.batch, rows.time)
            block = replace(block, times=times[own])
        if is_source:
            weights = np.ones(len(block), np.float32) if block.weights is None else block.weights
            block = replace(block, weights=weights)
            wanted = (block.ranks < np.maximum(reach[block.labels], size)) & (weights > NO_WEIGHT)
            block = block if wanted.all() else block.take(wanted)
        blocks.append(_narrowed(block))
    block = Block.joined(blocks)
    blocks.clear()

    numbers = np.zeros(len(block), int)
    if is_source:
        numbers = np.where(block.ranks < reach[block.labels], 0, block.ranks // space.budget.part_rows)
    by_number = {int(numbers[own[0]]): own for own in groups_of(numbers)}
    for number in range(space.budget.parts if is_source else 1):
        piece = block.take(by_number.get(number, np.arange(0)))
        present = () if piece.domains is None or number else np.unique(piece.domains).tolist()
        content = Samples({role: piece}, {key: names[key] for key in present}, are_dates)
        records.save(space.piece_file(role, number, part.start), content)
    return dict(blank), dict(unseen)


def _narrowed(block: Block) -> Block:
    """In single precision, if that loses nothing: the pieces of a large source are most of a run's scratch files."""
    with np.errstate(over="ignore"):
        numbers = block.numbers.astype(np.float32)
    lossless = ((numbers == block.numbers) | np.isnan(numbers)).all()
    return replace(block, numbers=np.ascontiguousarray(numbers)) if lossless else block


def _widened(block: Block) -> Block:
    return replace(block, numbers=block.numbers.astype(np.float64, copy=False))


def _merge(space: Workspace, starts: dict[str, list[int]], reach: Array) -> None:
    blocks, names, are_dates = {}, dict[int, str](), False
    for role, own in starts.items():
        pieces: list[Samples] = [records.load(space.piece_file(role, 0, start)) for start in own]
        names |= {key: name for piece in pieces for key, name in piece.domain_names.items()}
        are_dates |= any(piece.times_are_dates for piece in pieces)
        blocks[role] = _widened(Block.in_order(piece.blocks[role] for piece in pieces))
    source = blocks["source"]
    if len(source) < 2:
        raise InputError(
            "The weights are zero in all the source's rows, or all but one. Give them a weight above zero."
        )
    assert source.weights is not None
    weights = source.weights * (space.budget.part_rows / reach)[source.labels]  # a rare class was sampled further
    blocks["source"] = replace(source, weights=weights.astype(np.float32))
    records.save(space.sample_file, Samples(blocks, names, are_dates))


def later_part(space: Workspace, number: int, starts: Sequence[int], reach: Array) -> Block:
    """A part of the source after the first. It shares the first one's rows of the rare classes."""
    first, rare = space.samples().blocks["source"], reach > space.budget.part_rows
    pieces = (records.load(space.piece_file("source", number, start)).blocks["source"] for start in starts)
    common = (piece.take(~rare[piece.labels]) for piece in pieces)
    return _widened(Block.joined([*common, first.take(rare[first.labels])]))
