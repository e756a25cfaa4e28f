"""The class Φ of `--rule auto`. A new kind of map is a `Head` in a file of its own, and one line here."""

from dshift.maps.encoders import Layout
from dshift.maps.heads import DiscriminantHead, Head, LogitsHead, NetHead, RowsHead, TreesHead
from dshift.maps.plain import Columns
from dshift.maps.recipe import NARROW_COLUMNS, Recipe
from dshift.maps.scored import Candidate

# Each entry is a name, a head and a scaling.
Entry = tuple[str, Head, str]
ROWS: Entry = ("rows", RowsHead(directions_only=True), "compressed")
ANY_TABLE: list[Entry] = [
    ("trees", TreesHead(), "standard"),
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
CELLS: list[Entry] = [("discriminant", DiscriminantHead(), "centred"), *EMBEDDING]
MOST_TREE_CLASSES = 64  # a leaf holds a score for each class
GIVEN_AXES = 64


def table_candidates(layout: Layout, classes: int) -> list[Candidate]:
    entries = [*ANY_TABLE, *(WIDE_TABLE if layout.wide else NARROW_TABLE)]
    entries = [entry for entry in entries if entry[0] != "trees" or classes <= MOST_TREE_CLASSES]
    identity = len(layout.indicators) <= NARROW_COLUMNS
    if not identity and not layout.wide and len(layout.numeric):
        entries.append(ROWS)
    found = [Candidate(f"{name} ({scaling})", layout, scaling, head) for name, head, scaling in entries]
    return [*found, *([given_candidate(Columns("identity", layout.names), layout)] if identity else [])]


def embedding_candidates(layout: Layout) -> list[Candidate]:
    return [
        Candidate(f"{name} (embedding:{layout.names[0]})", layout, scaling, head) for name, head, scaling in EMBEDDING
    ]


def cell_candidates(layout: Layout, title: str) -> list[Candidate]:
    """On the genes' axes, or on an entry of `obsm`. A query often holds few of the types, so they align by class."""
    return [
        Candidate(f"{name} ({title})", layout, scaling, head, aligns_by_class=True) for name, head, scaling in CELLS
    ]


def given_candidate(recipe: Recipe, layout: Layout, specialist: bool = False) -> Candidate:
    return Candidate(recipe.name, layout, recipe, RowsHead(axes=GIVEN_AXES), specialist)


def scalings_of(layout: Layout) -> list[str]:
    """The first measures a target's shift. Its own structure is sought in the others, if there are any."""
    return ["compressed", "hellinger", "levelled-hellinger"] if layout.wide else ["compressed"]
