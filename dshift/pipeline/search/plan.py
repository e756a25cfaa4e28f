"""What a run will do and how much memory it will need, worked out before it starts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from dshift.errors import InputError, mib
from dshift.io.rows import part_spans
from dshift.maps import catalogue
from dshift.maps.candidate import Candidate
from dshift.maps.heads import SourceVoteHead, UserHead
from dshift.maps.plain import Columns, Embedding
from dshift.neighbors.index import bytes_per_row
from dshift.pipeline.memory import LEAST_INDEX, MIB, SAMPLE_CELLS, USABLE, WORKER_BASE, index_memory, sample_rows
from dshift.pipeline.reading.columns import Features, listed_recipes
from dshift.pipeline.search.budget import Budget, budget_of
from dshift.pipeline.search.request import Request
from dshift.selection.race import round_sizes
from dshift.selection.split import FOLDS

MOST_ROWS = 2**32 - 1  # a rank has 32 bits
MOST_CLASSIFIERS = 100  # of the user's: each is fitted four times


@dataclass(frozen=True)
class Plan:
    candidates: list[str]
    budget: Budget
    rounds: list[int]
    tasks: int
    memory_limit: int
    fixed_memory: int
    index_memory: int
    shards: int

    @property
    def projected_memory(self) -> int:
        return WORKER_BASE + self.fixed_memory + self.index_memory


def candidates_for(
    request: Request, features: Features, classes: int, without: Collection[str] = ()
) -> list[Candidate]:
    """Those that `auto` stands for, then those that the user listed."""
    settings, schema = request.settings, features.schema
    pool, candidates = tuple(name for name in features.pool if name not in without), list[Candidate]()
    if settings.automatic and settings.rule == "auto":
        candidates += catalogue.table_candidates(schema.layout(pool), classes, request.source.rows) if pool else []
        for feature in (f for f in schema.features if f.kind == "embedding" and f.name not in without):
            layout = schema.layout([feature.name])
            candidates += catalogue.embedding_candidates(layout, feature.title)
            if not feature.derived and f"embedding:{feature.name}" not in settings.candidates:
                candidates.append(catalogue.small_vote(Embedding(feature.title, layout.names), layout))
        candidates += [each for claim in request.wanted.claims for each in claim.candidates(schema, pool)]
    classifiers = [
        f"python:{path}" for spec in settings.specs if settings.rule == "auto" for path in spec.classifiers()
    ]
    if len(classifiers) > MOST_CLASSIFIERS:
        raise InputError(f"--candidates lists {len(classifiers):,} classifiers, and the limit is {MOST_CLASSIFIERS}.")
    learned = {candidate.name for candidate in candidates}
    for recipe in listed_recipes(request.source, replace(features, pool=pool), settings, bool(request.others)):
        layout = schema.layout(recipe.inputs)
        if recipe.name in classifiers and len(layout.indicators):
            feeding = Columns(recipe.name, recipe.inputs, settings.scale == "standard", named=False)
            candidates.append(Candidate(recipe.name, layout, feeding, UserHead(recipe.name.removeprefix("python:"))))
        elif recipe.name not in learned:
            candidates.append(Candidate(recipe.name, layout, recipe, SourceVoteHead()))
    return candidates


def plan_of(request: Request, features: Features, rows: int, classes: int, limit: int) -> Plan:
    if rows > MOST_ROWS:
        raise InputError(f"The source has {rows:,} rows, and the limit is {MOST_ROWS:,}. Sample it.")
    settings, wanted, width = request.settings, request.wanted, features.schema.compacted().batch_width
    candidates = candidates_for(request, features, classes)
    raced = [candidate for candidate in candidates if candidate.head.votes_with_whole_source]
    finalists = [c for c in candidates if not c.head.votes_with_whole_source] + raced[: settings.finalists]
    variants = (
        2
        if (wanted.domain or wanted.time) and request.others and not settings.is_plain("labeled" in request.tables)
        else 1
    )
    budget = budget_of(settings.budget, finalists, rows, width, classes, variants, features.schema.row_seconds)

    # A part of the source, the copies that a learner makes of it, and the scores of the held-out rows.
    fixed = 28 * budget.part_rows * (width + 6) + 8 * min(SAMPLE_CELLS, budget.part_rows * classes) + 16 * MIB
    index = rows * bytes_per_row(_widest(raced, rows, classes)) if raced else 0
    _refuse_misfit(settings.engine, limit, fixed, index)
    room = index_memory(limit, fixed)
    rounds = round_sizes(min(budget.part_rows, sample_rows(width)), rows) if raced else []
    fits = len(finalists) * (variants * (FOLDS + 1) + FOLDS + 2)
    passes = (2 + len(request.tables) + bool(raced)) * len(part_spans(rows, width))
    return Plan(
        candidates=[candidate.name for candidate in candidates],
        budget=budget,
        rounds=rounds or list(dict.fromkeys([min(budget.fold_rows, budget.part_rows), budget.rows])),
        tasks=passes + len(raced) * len(rounds) + fits + budget.parts + 20,
        memory_limit=limit,
        fixed_memory=fixed,
        index_memory=min(index, room),
        shards=max(1, -(-index // room)),
    )


def _widest(candidates: Sequence[Candidate], rows: int, classes: int) -> int:
    return max(candidate.shape(rows, classes, 1).columns for candidate in candidates)


def _refuse_misfit(engine: str, limit: int, fixed: int, index: int) -> None:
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
