"""What was amiss in the cells that were read."""

from collections import Counter
from dataclasses import dataclass, field

from dshift.errors import listing
from dshift.stored import stored

MOST_NAMED = 5


@stored("read-counts")
@dataclass
class ReadCounts:
    """Each by the feature's name."""

    blank: dict[str, int] = field(default_factory=dict)
    unseen: dict[str, int] = field(default_factory=dict)  # in a category that the source's encoding lacks
    unusable: dict[str, int] = field(default_factory=dict)  # blank texts and unreadable pictures
    examples: list[str] = field(default_factory=list)  # the first of those

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        pairs = (self.blank, other.blank), (self.unseen, other.unseen), (self.unusable, other.unusable)
        blank, unseen, unusable = (dict(Counter(first) + Counter(second)) for first, second in pairs)
        return ReadCounts(blank, unseen, unusable, [*dict.fromkeys(self.examples + other.examples)][:MOST_NAMED])

    def unusable_notice(self, table: str) -> str | None:
        if not self.unusable:
            return None
        return (
            f"{max(self.unusable.values()):,} rows of {table} have a blank or unreadable {listing(self.unusable)}, "
            f"and are not `supported`. The first: {'; '.join(self.examples)}."
        )

    def mostly_new_notice(self, table: str, rows: int) -> str | None:
        """A few rows may well have a new value."""
        if not (names := [name for name, count in self.unseen.items() if count > max(rows / 2, MOST_NAMED)]):
            return None
        return f"Most values of {listing(names)} in {table} are new to the model. Spell them as the source does."

    def notices(self, table: str, rows: int) -> list[str]:
        notices = list(filter(None, [self.unusable_notice(table)]))
        if self.blank:
            notices.append(
                f"{sum(self.blank.values()):,} missing cells of {table} were taken as blanks, or imputed for the maps "
                f"that need it ({_worst(self.blank)})."
            )
        if sparse := [name for name, count in Counter(self.blank).most_common() if count > rows / 2]:
            notices.append(f"Over half of the rows of {table} lack {listing(sparse)}.")
        if self.unseen:
            notices.append(
                f"{sum(self.unseen.values()):,} cells of {table} hold a category that is rare in the source, or absent "
                f"({_worst(self.unseen)})."
            )
        return notices


def _worst(counts: dict[str, int]) -> str:
    more = ", …" if len(counts) > MOST_NAMED else ""
    return ", ".join(f"{name!r} {count:,}" for name, count in Counter(counts).most_common(MOST_NAMED)) + more
