"""The maps that `--candidates auto` stands for under the three named rules, which vote in a space of coordinates."""

from dshift.maps.aligned_linear import Scores, SelfTrained, Viewed
from dshift.maps.plain import Columns
from dshift.maps.recipe import Recipe

# Scaling, alignment and head.
NARROW = (
    ("compressed", "shared", "rows"),
    ("compressed", "shared", "logits"),
    ("compressed", "shared", "shift-lda"),
    ("compressed", "per-domain", "logits"),
    ("compressed", "coral", "logits"),
    ("standard", "shared", "logits"),
    ("standard", "shared", "shift-lda"),
    ("standard", "per-domain", "rows"),
    ("standard", "per-domain", "logits"),
)
# Self-training pays on wide tables, whose classes form clusters, and costs accuracy on narrow ones.
WIDE = (
    ("compressed", "shared", "logits"),
    ("compressed", "shared", "shift-lda"),
    ("compressed", "per-domain", "logits"),
    *(
        (scaling, alignment, head)
        for scaling in ("hellinger", "levelled-hellinger")
        for alignment, head in (
            ("shared", "rows"),
            ("shared", "logits"),
            ("shared", "self-trained shift-lda"),
            ("per-domain", "rows"),
            ("per-domain", "self-trained logits"),
        )
    ),
    ("levelled-hellinger", "per-domain", "logits"),
    ("levelled-hellinger", "coral", "self-trained logits"),
)


def automatic_recipes(inputs: tuple[str, ...], wide: bool, has_target: bool) -> list[Recipe]:
    recipes: list[Recipe] = [Columns("identity", inputs)]
    for scaling, alignment, head in WIDE if wide else NARROW:
        if not has_target and (alignment != "shared" or head not in ("rows", "logits")):
            continue
        name = f"{head} ({scaling})" if alignment == "shared" else f"{head} ({scaling}, {alignment})"
        if head == "rows":
            recipes.append(Viewed(name, inputs, scaling, alignment))
        else:
            kind = SelfTrained if head.startswith("self-trained") else Scores
            recipes.append(kind(name, inputs, scaling, alignment, head.split()[-1]))
    return recipes
