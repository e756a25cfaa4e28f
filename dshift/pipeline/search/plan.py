"""What a run will do and how much memory it will need, worked out before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from dshift.errors import InputError, mib
from dshift.io.schema import Schema
from dshift.io.table import batch_rows
from dshift.maps.recipe import Recipe
from dshift.neighbors.index import bytes_per_row
from dshift.pipeline.memory import (
    LEAST_INDEX,
    MIB,
    SAMPLE_CELLS,
    USABLE,
    WORKER_BASE,
    index_memory,
    sample_rows,
    streaming_memory,
)
from dshift.pipeline.rows import part_spans
from dshift.pipeline.settings import Settings
from dshift.selection.race import round_sizes

MOST_ROWS = 2**32 - 1  # a rank has 32 bits
MANY_CANDIDATES = 16
MOST_HELD = 1024 * MIB


def batched(recipes: Sequence[Recipe], size: int) -> list[list[int]]:
    """Candidates to a task. Those that share a view go together, since they share its cost."""
    by_view: dict[object, list[int]] = {}
    for i, recipe in enumerate(recipes):
        by_view.setdefault(recipe.shared_work or i // size, []).append(i)
    return list(by_view.values())


@dataclass(frozen=True)
class Plan:
    candidates: list[str]
    sample_cap: int
    kept_rows: int  # of the source, that each worker holds: the early rounds then read no file
    holds_source: bool  # whether each worker has room for all of it, and enough candidates to read it for
    rounds: list[int]
    tasks: int
    memory_limit: int
    fixed_memory: int
    index_memory: int
    shards: int

    @property
    def sample_rows(self) -> int:
        return self.rounds[0]

    @property
    def projected_memory(self) -> int:
        return WORKER_BASE + self.fixed_memory + self.index_memory


def first_round_batch(candidates: int) -> int:
    return max(1, min(32, candidates // 16))


def plan_of(
    recipes: Sequence[Recipe], schema: Schema, rows: int, tables: int, classes: int, settings: Settings, limit: int
) -> Plan:
    refuse_too_many_rows(rows)
    first, later = min(rows, sample_rows(schema.batch_width)), list[int]()
    if settings.rule == "auto" and rows > first:
        later = [rows] if settings.exhaustive else round_sizes(first, rows)
    racing = len(recipes) > 1 and not settings.exhaustive
    kept = max([first, *(size for size in later if racing and size * (schema.batch_width + 2) <= SAMPLE_CELLS)])

    widths = {inputs: sum(schema.by_name[name].width for name in inputs) for inputs in {r.inputs for r in recipes}}
    fitting = 8 * first * tables * max(widths[recipe.inputs] * (5 if recipe.shared_work else 2) for recipe in recipes)
    streaming = streaming_memory(schema) * min(rows, batch_rows(schema.batch_width)) // batch_rows(schema.batch_width)
    row_bytes = 8 * (schema.width + 3)
    fixed = row_bytes * (kept + (tables - 1) * first) + max(fitting, streaming)
    index = rows * bytes_per_row(max(recipe.dimensions(widths[recipe.inputs], classes) for recipe in recipes))
    refuse_misfit(settings.engine, limit, fixed, index)

    spare = min(MOST_HELD, index_memory(limit, fixed) - 2 * index)  # an approximate engine needs two indexes' room
    texts = any(feature.kind == "text" for feature in schema.features)
    holds_source = kept < rows and len(recipes) >= MANY_CANDIDATES and not texts and rows * row_bytes <= spare
    fixed += rows * row_bytes * holds_source
    room = index_memory(limit, fixed)

    reading = (2 + tables) * len(part_spans(rows, schema.batch_width))
    weighing = len(batched(recipes, first_round_batch(len(recipes))))
    scoring = len(recipes) * (len(later) if settings.rule == "auto" else 1)
    return Plan(
        candidates=[recipe.name for recipe in recipes],
        sample_cap=sample_rows(schema.batch_width),
        kept_rows=kept,
        holds_source=holds_source,
        rounds=[first, *later],
        tasks=reading + weighing + scoring + 4,
        memory_limit=limit,
        fixed_memory=fixed,
        index_memory=min(index, room),
        shards=-(-index // room),
    )


def refuse_too_many_rows(rows: int) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"The source has {rows:,} rows, and the limit is {MOST_ROWS:,}. Sample it.")


def refuse_misfit(engine: str, limit: int, fixed: int, index: int) -> None:
    least, room = int((WORKER_BASE + fixed + LEAST_INDEX) / USABLE), index_memory(limit, fixed)
    if least > limit:
        raise InputError(
            f"This run needs {mib(least)} for each worker, but each has {mib(limit)}. "
            "Raise --memory-limit, or use fewer --workers. It needs less if you --ignore some columns."
        )
    if engine in ("pynndescent", "faiss") and 2 * index > room:
        raise InputError(
            f"--engine {engine} needs {mib(2 * index)} on one worker, which has {mib(room)} "
            "to spare. Use --engine exact, which shards its index. Raise --memory-limit to keep this engine."
        )


def shares_of(size: int, slots: int, candidates: int, unit: int) -> list[tuple[int, int]]:
    """Ranges of [0, size) that start on a multiple of `unit`: several, if the candidates alone leave workers idle."""
    count = max(1, min(slots // candidates, size // 20_000))
    edges = [size * i // count // unit * unit for i in range(count)]
    return list(zip(edges, [*edges[1:], size], strict=True))
