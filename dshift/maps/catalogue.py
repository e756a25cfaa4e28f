"""The candidates that `auto` stands for. A new kind is a `Head` in a file of its own, and one line here."""

from dshift.maps.candidate import Candidate
from dshift.maps.encoders import Layout
from dshift.maps.heads import (
    DiscriminantHead,
    ForestHead,
    Head,
    LogitsHead,
    NetHead,
    RowsHead,
    SmallVoteHead,
    TreesHead,
)
from dshift.maps.plain import Columns
from dshift.maps.recipe import NARROW_COLUMNS, Recipe

# Each entry is a name, a head and a scaling.
Entry = tuple[str, Head, str]
ROWS: Entry = ("rows", RowsHead(directions_only=True), "compressed")
TREES: Entry = ("trees", TreesHead(), "standard")
FOREST: Entry = ("forest", ForestHead(), "compressed")
# Among many classes each has few rows, and a penalty shrinks the smallest most. A discriminant has no penalty.
DISCRIMINANT: Entry = ("discriminant", DiscriminantHead(), "standard")
ANY_TABLE: list[Entry] = [
    ("net", NetHead(), "compressed"),
    ("logits", LogitsHead(), "compressed"),
]
NARROW_TABLE: list[Entry] = [("logits", LogitsHead(), "standard")]
WIDE_TABLE: list[Entry] = [
    ROWS,
    ("logits", LogitsHead(), "hellinger"),
    ("rows", RowsHead(directions_only=True), "hellinger"),
    ("logits", LogitsHead(), "levelled-hellinger"),
    ("rows", RowsHead(directions_only=True), "levelled-hellinger"),
]
EMBEDDING: list[Entry] = [("net", NetHead(), "centred"), ("logits", LogitsHead(), "centred")]
MOST_TREE_CLASSES = 64  # a leaf holds a score for each class
MOST_FOREST_ROWS = 50_000  # of a source. On more, the boosted trees leave it too little to add
SMALL_VOTE_AXES = 64


def table_candidates(layout: Layout, classes: int, rows: int) -> list[Candidate]:
    first = [TREES, FOREST] if rows <= MOST_FOREST_ROWS else [TREES]
    first = first if classes <= MOST_TREE_CLASSES else [DISCRIMINANT]
    entries = [*first, *ANY_TABLE, *(WIDE_TABLE if layout.wide else NARROW_TABLE)]
    identity = len(layout.indicators) <= NARROW_COLUMNS
    if not identity and not layout.wide and len(layout.numeric):
        entries.append(ROWS)
    candidates = [Candidate(f"{name} ({scaling})", layout, scaling, head) for name, head, scaling in entries]
    return [*candidates, *([small_vote(Columns("identity", layout.names), layout)] if identity else [])]


def embedding_candidates(layout: Layout, title: str) -> list[Candidate]:
    """Classes that are tight enough to be aligned one by one also suit a discriminant."""
    entries = [*([("discriminant", DiscriminantHead(), "centred")] if layout.by_class else []), *EMBEDDING]
    return [Candidate(f"{name} ({title})", layout, scaling, head) for name, head, scaling in entries]


def small_vote(recipe: Recipe, layout: Layout, specialist: bool = False) -> Candidate:
    return Candidate(recipe.name, layout, recipe, SmallVoteHead(axes=SMALL_VOTE_AXES), specialist)


def scalings_of(layout: Layout) -> list[str]:
    """The first measures a target's shift. Its own structure is sought in the others, if there are any."""
    return ["compressed", "hellinger", "levelled-hellinger"] if layout.wide else ["compressed"]
