"""The passes that come before any candidate: a profile of the source, and a bounded sample of each table."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from dshift.errors import InputError, listing
from dshift.io import records
from dshift.io.cells import composed, loosely
from dshift.io.classes import UNLABELED, Classes, can_label
from dshift.io.location import Location
from dshift.io.profile import MOST_VALUES, Profile, profile_span
from dshift.io.schema import Schema
from dshift.io.table import Table, batch_rows
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.reading.columns import Wanted
from dshift.pipeline.rows import Block, Part, Rows, part_spans


def refuse_empty(table: Table, mend: str = "Check the export that made it.") -> None:
    if not table.rows:
        raise InputError(f"{table.name} has no rows. {mend}")


def glimpse(source: Table, wanted: Wanted) -> Profile:
    """A profile of the first rows, enough to plan by."""
    stop = min(source.rows, batch_rows(len(wanted.columns)))
    return profile_span(source, wanted.columns, None, wanted.categorical, (0, stop))


def profiled(
    executor: Executor, table: Table, wanted: Wanted, load: int, keep: Location
) -> tuple[Profile, tuple[Part, ...]]:
    refuse_empty(table)
    if wanted.label and not can_label(table.types[wanted.label]):
        raise InputError(
            f"The label {wanted.label!r} of {table.name} has type {table.types[wanted.label]}. Store it as text."
        )
    spans = part_spans(table.rows, load)
    tasks = {
        str(span[0]): partial(profile_span, table, wanted.columns, wanted.label, wanted.categorical, span)
        for span in spans
    }
    found = executor.map(f"Profiling {table.name}", tasks, keep)
    firsts = itertools.accumulate((profile.rows for profile in found), initial=0)
    return functools.reduce(Profile.__add__, found), tuple(
        Part(*span, first) for span, first in zip(spans, firsts, strict=False)
    )


def label_counts(table: Table, label: str, profile: Profile) -> dict[Any, int]:
    counts = profile.values[label].counts
    measured = (
        counts and len(counts) > max(20, profile.rows / 2) and all(_is_fraction(value) for value in list(counts)[:3])
    )
    if counts is None or measured:
        raise InputError(
            f"The label {label!r} of {table.name} has over {len(counts or ()) or MOST_VALUES:,} values, "
            "so it is continuous or an id. Name the column of classes with --label, or bin this one."
        )
    if not counts:
        raise InputError(
            f"The label {label!r} of {table.name} is blank in every row. Fill it in, or name another with --label."
        )
    if any(isinstance(value, float) and abs(value) == float("inf") for value in counts):
        raise InputError(f"The label {label!r} of {table.name} is infinite in some rows. Mend or blank them.")
    return counts


def _is_fraction(value: object) -> bool:
    try:
        return not float(str(value)).is_integer()
    except ValueError:
        return False


def label_notices(table: Table, counts: dict[Any, int]) -> list[str]:
    notices = []
    if left_out := table.rows - sum(counts.values()):
        notices.append(f"{left_out:,} rows of {table.name} have no label and were left out.")
    labels = {composed(str(value)) for value in counts}
    spellings = Counter(map(loosely, labels))
    if alike := sorted(label for label in labels if spellings[loosely(label)] > 1):
        notices.append(
            f"The labels {listing(alike)} differ only in case or spaces, and were kept as different classes."
        )
    return notices


def with_target_classes(classes: Classes, table: Table, counts: dict[Any, int]) -> tuple[Classes, list[str]]:
    found = list(counts)
    new = [value for value, code in zip(found, classes.code_of(found), strict=True) if code == UNLABELED]
    extended = classes.extended(found)
    if len(new) == len(found) or UNLABELED in extended.code_of(found):
        raise InputError(
            f"{table.name} has the labels {listing(new)}, but the source has {listing(classes.values)}. "
            "Spell them alike."
        )
    return extended, [f"The classes {listing(new)} occur only in the target's labels."] if new else []


def gather(
    executor: Executor, tables: dict[str, tuple[Rows, int]], schema: Schema, work: Location
) -> tuple[dict[str, Any], list[str]]:
    """Store the first rows of each table's seeded order as `sample.npz`. Returns imputed counts, and notices."""
    tasks = {
        f"{role}-{part.start}": partial(
            _gather_part, rows, schema, size, part, work / "pieces" / f"{role}-{part.start}.npz"
        )
        for role, (rows, size) in tables.items()
        for part in rows.parts
    }
    counted = dict(zip(tasks, executor.map("Sampling", tasks, work / "counts"), strict=True))
    pieces = {
        role: [work / "pieces" / f"{role}-{part.start}.npz" for part in rows.parts]
        for role, (rows, _) in tables.items()
    }
    executor.one("Merging the sample", partial(_merge, pieces, work / "sample.npz"), work / "merged")
    return cell_report({role: rows for role, (rows, _) in tables.items()}, counted, imputing=True)


def cell_report(
    tables: dict[str, Rows], counted: dict[str, tuple[dict[str, int], dict[str, int]]], imputing: bool
) -> tuple[dict[str, Any], list[str]]:
    """Each table's counts of blank cells, and notices. `counted` has the blank and unseen cells of each part."""
    imputed, notices = {}, []
    for role, rows in sorted(tables.items()):
        own = [counted[f"{role}-{part.start}"] for part in rows.parts]
        missing, unseen = total_cells(own)
        imputed[role] = dict(missing)
        notices += cell_notices(rows.table.name, rows.table.rows, missing, unseen, imputing)
    return imputed, notices


def total_cells(parts: Sequence[tuple[dict[str, int], dict[str, int]]]) -> tuple[Counter[str], Counter[str]]:
    """The imputed and the unseen cells of all parts."""
    imputed, unseen = (sum((Counter(part[i]) for part in parts), Counter[str]()) for i in (0, 1))
    return imputed, unseen


def cell_notices(table: str, rows: int, imputed: Counter[str], unseen: Counter[str], imputing: bool) -> list[str]:
    def worst(counts: Counter[str]) -> str:
        more = ", …" if len(counts) > 5 else ""
        return ", ".join(f"{name!r} {count:,}" for name, count in counts.most_common(5)) + more

    notices = []
    if imputed:
        fate = "imputed from the source" if imputing else "taken as blanks, or imputed for the maps that need it"
        notices.append(f"{imputed.total():,} missing cells of {table} were {fate} ({worst(imputed)}).")
    if sparse := [name for name, count in imputed.most_common() if count > rows / 2]:
        notices.append(f"Over half of the rows of {table} lack {listing(sparse)}. Consider passing them to --ignore.")
    if unseen:
        notices.append(
            f"{unseen.total():,} cells of {table} hold a category that is rare in the source, or absent "
            f"({worst(unseen)})."
        )
    return notices


def _gather_part(
    rows: Rows, schema: Schema, size: int, part: Part, piece: Location
) -> tuple[dict[str, int], dict[str, int]]:
    blocks, imputed, unseen = [], Counter[str](), Counter[str]()
    for block, encoded in rows.scan_counting(schema, 0, size, [part]):
        blocks.append(block)
        imputed += encoded.imputed
        unseen += encoded.unseen
    records.save(piece, Block.in_order(blocks))
    return dict(imputed), dict(unseen)


def _merge(pieces: dict[str, list[Location]], out: Location) -> None:
    records.save(out, {role: Block.in_order(map(records.load, files)) for role, files in pieces.items()})
