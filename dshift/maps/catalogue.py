"""The class Φ of `--rule auto`. A new kind of map is a `Head` in a file of its own, and one line here."""

from dshift.maps.encoders import Layout
from dshift.maps.heads import Head, LogitsHead, NetHead, RowsHead, TreesHead
from dshift.maps.plain import Columns
from dshift.maps.recipe import NARROW_COLUMNS, Recipe
from dshift.maps.scored import Candidate

HEADS: dict[str, Head] = {
    "trees": TreesHead(),
    "net": NetHead(),
    "logits": LogitsHead(),
    "rows": RowsHead(directions_only=True),
}
# Each entry is a head and a scaling.
ANY_TABLE = (("trees", "standard"), ("net", "compressed"), ("logits", "compressed"))
NARROW_TABLE = (("logits", "standard"),)
WIDE_TABLE = (
    ("rows", "compressed"),
    ("logits", "hellinger"),
    ("rows", "hellinger"),
    ("logits", "levelled-hellinger"),
    ("rows", "levelled-hellinger"),
)
EMBEDDING = (("net", "centred"), ("logits", "centred"))
MOST_TREE_CLASSES = 64  # a leaf holds a score for each class
GIVEN_AXES = 64


def table_candidates(layout: Layout, classes: int) -> list[Candidate]:
    pairs = [*ANY_TABLE, *(WIDE_TABLE if layout.wide else NARROW_TABLE)]
    pairs = [pair for pair in pairs if pair[0] != "trees" or classes <= MOST_TREE_CLASSES]
    identity = len(layout.indicators) <= NARROW_COLUMNS
    if not identity and not layout.wide and len(layout.numeric):
        pairs.append(("rows", "compressed"))
    found = [Candidate(f"{head} ({scaling})", layout, scaling, HEADS[head]) for head, scaling in pairs]
    return [*found, *([given_candidate(Columns("identity", layout.names), layout)] if identity else [])]


def embedding_candidates(layout: Layout) -> list[Candidate]:
    return [
        Candidate(f"{head} (embedding:{layout.names[0]})", layout, scaling, HEADS[head]) for head, scaling in EMBEDDING
    ]


def given_candidate(recipe: Recipe, layout: Layout, specialist: bool = False) -> Candidate:
    return Candidate(recipe.name, layout, recipe, RowsHead(axes=GIVEN_AXES), specialist)


def scalings_of(layout: Layout) -> list[str]:
    """The first measures a target's shift. Its own structure is sought in the others, if there are any."""
    return ["compressed", "hellinger", "levelled-hellinger"] if layout.wide else ["compressed"]
