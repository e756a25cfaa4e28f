"""Where a CSV file's table starts, and how it is punctuated, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa

from dshift.errors import InputError, as_names, suggestion
from dshift.io.table import default_names, distinct_names
from dshift.io.values import MISSING, Notation, unguarded

SEPARATORS = ("\t", ";", "|", ",")  # in a tie the comma loses: it also marks decimals


@dataclass(frozen=True)
class CsvOptions:
    """How to read CSV files. What is left as None is taken from each file's first lines."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    skip_rows: int | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", as_names(self.missing))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        for name in ("separator", "decimal", "thousands"):
            if (mark := getattr(self, name)) is not None and len(mark) != 1:
                raise InputError(f"--{name} takes one character, not {mark!r}.")


def csv_options(given: Mapping[str, Any] | None) -> CsvOptions:
    known = [field.name for field in fields(CsvOptions)]
    if unknown := [name for name in given or () if name not in known]:
        raise InputError(f"csv has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")
    return CsvOptions(**given or {})


@dataclass(frozen=True)
class Layout:
    separator: str
    skipped_lines: int  # all that stands above the first row of data
    names: list[str]
    notation: Notation
    aligned: bool = False  # whether a run of spaces is one separator
    row_names: str | None = None  # the first column, if the header has no cell for it


def layout_of(lines: list[str], options: CsvOptions, file: str) -> Layout:
    skipped = options.skip_rows or 0
    parsed = {
        mark: _records(lines[skipped:], mark) for mark in ([options.separator] if options.separator else SEPARATORS)
    }
    separator = max(parsed, key=lambda mark: _regularity(parsed[mark]))
    records, aligned = parsed[separator], False
    if separator == " ":
        squeezed = _records(squeezed_lines(lines[skipped:]), separator, aligned=True)
        aligned = squeezed != records and _regularity(squeezed) >= _regularity(records)
        aligned &= len({len(cells) for _, _, cells in squeezed[len(squeezed) // 2 :]}) == 1
        records = squeezed if aligned else records
    if not records:
        raise InputError(f"{file} has no rows.")
    width = _usual_width(records)
    first = 0 if options.skip_rows is not None else _table_start(records, width)
    (start, end, cells), body = records[first], [cells for _, _, cells in records[first + 1 :]]
    row_names = None
    if len(cells) == width - 1 and options.header is not False and _is_header(["", *cells], body, MISSING):
        if not any(row[-1].strip() for row in body):  # each row ends with a separator
            cells = [*cells, ""]
        elif len({row[0] for row in body}) == len(body):  # as R writes them
            cells, row_names = ["", *cells], "Unnamed: 0"
    if len(cells) != width:
        raise InputError(
            f"{file}: line {skipped + start + 1} has {len(cells)} cells but most lines have {width}. Give every column "
            "a name, or say how the file is laid out with --separator and --skip-rows."
        )
    if (
        width == 1
        and not options.separator
        and body
        and all(len(row[0].split()) > 1 and _is_number(row[0].split()[0]) for row in body)
    ):
        raise InputError(f"{file} seems to have spaces between its cells. Pass --separator ' '.")
    missing = (*MISSING, *options.missing)
    notation = Notation(options.decimal or _decimal_mark(body, options.thousands), options.thousands, missing)
    if options.header is False or (options.header is None and not _is_header(cells, body, missing)):
        return Layout(separator, skipped + start, default_names(width), notation, aligned)
    cells = unguarded(pa.array(cells, pa.string())).to_pylist()
    names = [" ".join(cell.split()) or f"Unnamed: {i}" for i, cell in enumerate(cells)]
    mend = " If its first line is data, pass --no-header."
    return Layout(separator, skipped + end, distinct_names(names, file, mend), notation, aligned, row_names)


def squeezed_lines(lines: Iterable[str]) -> Iterator[str]:
    """For a reader that skips the spaces before each cell."""
    return (line.strip() + "\n" for line in lines)


Record = tuple[int, int, list[str]]  # first line, the line after the last, and cells


def _records(lines: Iterable[str], separator: str, aligned: bool = False) -> list[Record]:
    reader, records, start = csv.reader(lines, delimiter=separator, skipinitialspace=aligned), [], 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((start, reader.line_num, cells))
            start = reader.line_num
    except csv.Error:  # the wrong separator may leave a quote open
        pass
    return records


def _usual_width(records: list[Record]) -> int:
    return Counter(len(cells) for _, _, cells in reversed(records)).most_common(1)[0][0]


def _regularity(records: list[Record]) -> tuple[bool, float]:
    if not records:
        return False, 0
    width = _usual_width(records)
    return width > 1, round(sum(len(cells) == width for _, _, cells in records) / len(records), 1)


def _table_start(records: list[Record], width: int) -> int:
    """Past the titles: short lines, or lines that a spreadsheet padded with empty cells."""
    for i, (_, _, cells) in enumerate(records[:-1]):
        filled = [cell for cell in cells if cell.strip()]
        padded = len(filled) <= max(1, min(2, width // 3)) < width and cells[0].strip() and not cells[-1].strip()
        short = len(cells) < width and (len(cells) == 1 or len(cells) < width - 1 or not _is_data(records[i + 1][2]))
        if _is_data(filled[:1]) or not (short or padded):
            return i
    return len(records) - 1


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell.strip()))


def _is_data(cells: list[str]) -> bool:
    return any(map(_is_number, cells))


def _is_header(cells: list[str], body: list[list[str]], missing: tuple[str, ...]) -> bool:
    """Whether the first row is all names, or has a name above a column of numbers, or just counts the columns."""
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    if len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]:
        return True
    for i, cell in enumerate(cells):
        below = [row[i] for row in body if len(row) == len(cells) and row[i].strip() not in missing]
        if cell.strip() not in missing and not _is_number(cell) and below and all(map(_is_number, below)):
            return True
    # Among words alone, a name seldom recurs in its own column, unless files were joined with their headers.
    recurring = sum(any(row[i : i + 1] == [cell] for row in body) for i, cell in enumerate(cells) if cell.strip())
    return not numbers and (recurring < len(cells) or any(map(_is_data, body)))


def _decimal_mark(body: list[list[str]], thousands: str | None) -> str:
    """A comma only where some cell proves it: 1,234 alone could be either, and is refused later."""
    if thousands in (".", ","):
        return "," if thousands == "." else "."
    cells = [cell.strip() for row in body for cell in row]
    commas = sum(bool(re.fullmatch(r"[-+]?(\d*,(\d{1,2}|\d{4,})|0,\d+|\d{4,},\d+)([eE][-+]?\d+)?", c)) for c in cells)
    return "," if commas > sum(bool(re.fullmatch(r"[-+]?\d*\.\d+", cell)) for cell in cells) else "."
