"""Counts of what was amiss in a table's cells as they were encoded, and the notices that tell the user of it."""

from collections import Counter
from dataclasses import dataclass, field

from dshift.errors import InputError, quoted_list
from dshift.stored import stored

MAX_NAMED = 5  # the rows or columns that a notice names


@stored("read-counts", missing="blank", truncated="cut")
@dataclass
class ReadCounts:
    """Counts of the cells that could not be encoded as they stand. Those of several batches add.

    Attributes:
        missing: The number of missing values, by column.
        unseen: The number of cells with a category that the source's encoding lacks, by column.
        unusable: The number of missing texts and unreadable pictures that the model needs, by column.
        examples: Descriptions of the first rows that have one of those.
        truncated: The number of texts that are longer than an encoder reads, by a description of that limit.
        unreadable: The number of cells that hold no finite number and were read as missing, by column.
        first_unreadable: For each such column, the error that names its first such cell and the fix.
    """

    missing: dict[str, int] = field(default_factory=dict)
    unseen: dict[str, int] = field(default_factory=dict)
    unusable: dict[str, int] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    truncated: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    first_unreadable: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        """Return the counts of these rows followed by the other's."""
        return ReadCounts(
            missing=dict(Counter(self.missing) + Counter(other.missing)),
            unseen=dict(Counter(self.unseen) + Counter(other.unseen)),
            unusable=dict(Counter(self.unusable) + Counter(other.unusable)),
            examples=list(dict.fromkeys(self.examples + other.examples))[:MAX_NAMED],
            truncated=dict(Counter(self.truncated) + Counter(other.truncated)),
            unreadable=dict(Counter(self.unreadable) + Counter(other.unreadable)),
            first_unreadable=other.first_unreadable | self.first_unreadable,
        )

    def add_unreadable(self, column: str, count: int, first: InputError) -> None:
        """Count cells of a column that hold no finite number, given the error for the first of them."""
        self.unreadable[column] = self.unreadable.get(column, 0) + count
        self.first_unreadable.setdefault(column, str(first))

    def refuse_unreadable_columns(self, rows: int) -> None:
        """Raise an InputError if most of a column is unreadable, for a caller that gives no status."""
        for column, count in self.unreadable.items():
            readable = rows - self.missing.get(column, 0)
            if count > max(readable, min(MAX_NAMED, rows / 2)):
                raise InputError(self.first_unreadable[column])

    def unreadable_notices(self) -> list[str]:
        """Return a notice for each of the columns that have most unreadable cells."""
        return [
            f"{count:,} {'cell' if count == 1 else 'cells'} of {column!r} held no finite number, and "
            f"{'was' if count == 1 else 'were'} read as missing. {self.first_unreadable[column]}"
            for column, count in Counter(self.unreadable).most_common(MAX_NAMED)
        ]

    def truncation_notices(self, table_name: str) -> list[str]:
        """Return a notice for each encoder's limit that some texts exceed."""
        return [
            f"About {count:,} texts of {table_name} are longer than {limit}." for limit, count in self.truncated.items()
        ]

    def unusable_notice(self, table_name: str) -> str | None:
        """Return a notice of the rows that lack a needed text or picture, if there are any."""
        if not self.unusable:
            return None
        return (
            f"{max(self.unusable.values()):,} rows of {table_name} have a blank or unreadable "
            f"{quoted_list(self.unusable)}, and are not `supported`. The first: {'; '.join(self.examples)}."
        )

    def mostly_new_notice(self, table_name: str, rows: int) -> str | None:
        """Return a notice of the columns in which most rows have an unseen category, if there are any.

        A handful of rows may well all have a new value, so those give no notice.
        """
        names = [name for name, count in self.unseen.items() if count > max(rows / 2, MAX_NAMED)]
        if not names:
            return None
        return (
            f"Most values of {quoted_list(names)} in {table_name} are new to the model. Spell them as the source does."
        )

    def notices(self, table_name: str, rows: int) -> list[str]:
        """Return notices of all that was counted in a table of so many rows."""
        unusable = self.unusable_notice(table_name)
        notices = [unusable] if unusable else []
        notices += self.truncation_notices(table_name) + self.unreadable_notices()
        if self.missing:
            notices.append(
                f"{sum(self.missing.values()):,} missing cells of {table_name} were taken as blanks, or imputed for "
                f"the maps that need it ({_list_largest(self.missing)})."
            )
        mostly_missing = [name for name, count in Counter(self.missing).most_common() if count > rows / 2]
        if mostly_missing:
            notices.append(f"Over half of the rows of {table_name} lack {quoted_list(mostly_missing)}.")
        if self.unseen:
            notices.append(
                f"{sum(self.unseen.values()):,} cells of {table_name} hold a category that is rare in the source, or "
                f"absent ({_list_largest(self.unseen)})."
            )
        return notices


def _list_largest(counts: dict[str, int]) -> str:
    """Return the few columns with the largest counts, each with its count, as words for a notice."""
    largest = [f"{name!r} {count:,}" for name, count in Counter(counts).most_common(MAX_NAMED)]
    if len(counts) > MAX_NAMED:
        largest.append("…")
    return ", ".join(largest)
