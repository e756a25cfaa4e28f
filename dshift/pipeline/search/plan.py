"""What a run will do and how much memory it will need, worked out before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from dshift.errors import InputError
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


def batched(recipes: Sequence[Recipe], size: int) -> list[list[int]]:
    """Candidates to a task. Those that share a view go together, since they share its cost."""
    by_view: dict[object, list[int]] = {}
    for i, recipe in enumerate(recipes):
        by_view.setdefault(recipe.shared_work or i // size, []).append(i)
    return list(by_view.values())


@dataclass(frozen=True)
class Plan:
    candidates: list[str]
    rows: int
    sample_cap: int
    kept_rows: int  # of the source, that each worker holds: the early rounds then read no file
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
    if rows > MOST_ROWS:
        raise InputError(f"The source has {rows:,} rows, and the limit is {MOST_ROWS:,}. Sample it.")
    first = min(rows, sample_rows(schema.load))
    rounds = (
        [rows] if settings.exhaustive and rows > first else round_sizes(first, rows) if settings.rule == "auto" else []
    )
    racing = len(recipes) > 1 and not settings.exhaustive
    kept = max([first, *(size for size in rounds if racing and size * (schema.load + 2) <= SAMPLE_CELLS)])
    widths = {recipe.inputs: 0 for recipe in recipes}
    widths = {inputs: sum(schema.by_name[name].width for name in inputs) for inputs in widths}
    fitting = 8 * first * tables * max(widths[recipe.inputs] * (5 if recipe.shared_work else 2) for recipe in recipes)
    fixed = 8 * (kept + (tables - 1) * first) * (schema.width + 2) + max(
        fitting, streaming_memory(schema) * min(rows, batch_rows(schema.load)) // batch_rows(schema.load)
    )
    least = int((WORKER_BASE + fixed + LEAST_INDEX) / USABLE)
    if least > limit:
        raise InputError(
            f"This run needs {least / MIB:,.0f} MiB for each worker, but each has {limit / MIB:,.0f} MiB. "
            "Raise --memory-limit, use fewer --workers, or --ignore some columns."
        )
    dimensions = max(recipe.dimensions(widths[recipe.inputs], classes) for recipe in recipes)
    whole, room = rows * bytes_per_row(dimensions), index_memory(limit, fixed)
    if settings.engine in ("pynndescent", "faiss") and 2 * whole > room:
        raise InputError(
            f"--engine {settings.engine} needs {2 * whole / MIB:,.0f} MiB on one worker, which has "
            f"{room / MIB:,.0f} MiB "
            "to spare. Raise --memory-limit, or use --engine exact, which shards its index."
        )
    scoring = len(recipes) * (len(rounds) if settings.rule == "auto" else 1)
    tasks = (
        (2 + tables) * len(part_spans(rows, schema.load))
        + len(batched(recipes, first_round_batch(len(recipes))))
        + scoring
        + 4
    )
    names = [recipe.name for recipe in recipes]
    return Plan(
        names,
        rows,
        sample_rows(schema.load),
        kept,
        [first, *rounds],
        tasks,
        limit,
        fixed,
        min(whole, room),
        -(-whole // room),
    )


def shares_of(size: int, slots: int, candidates: int, unit: int) -> list[tuple[int, int]]:
    """Ranges of [0, size) that start on a multiple of `unit`: several, if the candidates alone leave workers idle."""
    count = max(1, min(slots // candidates, size // 20_000))
    edges = [size * i // count // unit * unit for i in range(count)]
    return list(zip(edges, [*edges[1:], size], strict=True))
