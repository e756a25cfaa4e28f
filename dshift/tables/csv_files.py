"""CSV files. A file's layout is judged from its first lines. Every cell is kept as typed, and what is a number is
decided later, from the whole column."""

import contextlib
import csv
import functools
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dshift.errors import InputError, StorageError, as_names, suggestion
from dshift.files.location import Location
from dshift.tables.parquet import ParquetTable
from dshift.tables.table import ASKED, BATCH_ROWS, Batch, Table, default_names, distinct_names, rebatch
from dshift.tables.values import MISSING, TOTAL, Notation, unguarded

SEPARATORS = ("\t", ";", "|", ",")  # in a tie the comma loses: it also marks decimals
HEAD_LINES = 200
BLOCK_BYTES = 2**22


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


class CsvTable(Table):
    location: Location
    seekable, typed = False, True

    def __init__(self, location: Location, options: CsvOptions) -> None:
        self.location, self.name, self._options = location, str(location), options
        with self._opened() as content:
            if ASKED.encode() in content.read(len(ASKED) + 4):  # `ask` wrote it, however the user's files are laid out
                self._options = options = replace(
                    options, separator=None, encoding="utf-8", header=True, skip_rows=None
                )
        with self._opened() as content:
            text = io.TextIOWrapper(content, options.encoding)
            lines = [line.lstrip("\ufeff") for line in itertools.islice(text, HEAD_LINES + (options.skip_rows or 0))]
        if any("\0" in line for line in lines):
            raise InputError(f"{location} is not {options.encoding} text. Name its encoding, as in --encoding utf-16.")
        self._layout = layout_of(lines, options, self.name)
        self.notation, self.reading = self._layout.notation, options
        self.types, self.embeddings = dict.fromkeys(self._layout.names, pa.string()), {}
        self.annotations = frozenset(filter(None, [self._layout.row_names]))
        if any(line.lower().startswith("@attribute") for line in lines):
            self.hint = "dshift does not read the names in an ARFF file's header. Export it as CSV."
        elif "column0" in self.types:
            self.hint = "If its first line names the columns, pass --header."
        else:
            self.hint = "If its first line is data, pass --no-header." * (not any(map(str.isdigit, "".join(lines))))
        size = location.files()[location]["size"] * (4 if location.name.lower().endswith((".gz", ".bz2", ".xz")) else 1)
        whole = len(lines) < HEAD_LINES
        self.rows = (
            len(lines) - self._layout.skipped_lines
            if whole
            else max(HEAD_LINES, size * len(lines) // sum(map(len, lines)))
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            unpack = compr[infer_compression(self.location.name)]
            with self.location.open() as stored, unpack(stored, mode="rb") as content:
                yield content
        except (UnicodeError, LookupError, pa.ArrowInvalid) as error:
            if isinstance(error, pa.ArrowInvalid) and "UTF8" not in str(error):
                raise InputError(f"{self.name}: {error}. Mend that line, or set --separator or --skip-rows.") from error
            raise InputError(
                f"{self.name} is not {self._options.encoding} text. Save it as UTF-8 CSV, or name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16."
            ) from error
        except StorageError:
            raise
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            # A decompressor's error has no errno. One that has is the storage's, and may pass.
            raise (StorageError if getattr(error, "errno", None) else InputError)(
                f"Cannot read {self.name}: {error}"
            ) from error

    def _pieces(self) -> Iterator[pa.Table]:
        with self._opened() as content:
            for piece in self._aligned(content) if self._layout.aligned else self._separated(content):
                filled = functools.reduce(pc.or_, (pc.not_equal(pc.utf8_trim_whitespace(c), "") for c in piece.columns))
                yield pa.table([unguarded(column) for column in piece.filter(filled).columns], self._layout.names)

    def _separated(self, content: IO[bytes]) -> Iterator[pa.RecordBatch]:
        layout, blank = self._layout, " \t" + self._layout.separator
        return pyarrow.csv.open_csv(
            content,
            pyarrow.csv.ReadOptions(
                column_names=layout.names,
                skip_rows=layout.skipped_lines,
                encoding=self._options.encoding,
                block_size=BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=self.types),
        )

    def _aligned(self, content: IO[bytes]) -> Iterator[pa.RecordBatch]:
        """Arrow's reader takes each space as a separator."""
        names, text = self._layout.names, io.TextIOWrapper(content, self._options.encoding)
        lines = (line.lstrip("\ufeff") for line in itertools.islice(text, self._layout.skipped_lines, None))
        records = filter(None, csv.reader(squeezed_lines(lines), delimiter=" ", skipinitialspace=True))
        while rows := list(itertools.islice(records, BLOCK_BYTES // 64 // len(names) + 1)):
            if odd := next((row for row in rows if len(row) != len(names)), None):
                raise pa.ArrowInvalid(f"Expected {len(names)} columns, got {len(odd)}: {' '.join(odd)[:100]}")
            yield pa.record_batch([pa.array(column) for column in zip(*rows, strict=True)], names)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        for batch in rebatch(self, self._pieces() if self.rows else (), 0, size, numbers, others):
            if batch.start >= start:
                yield batch
            if batch.start + size >= stop:
                return

    def stage(self, folder: Location) -> Table:
        copy = folder / "text.parquet"
        if not copy.exists():
            with (
                copy.writing() as path,
                pq.ParquetWriter(path, pa.schema(self.types), write_page_checksum=True) as writer,
            ):
                for piece in self._pieces() if self.rows else ():
                    writer.write_table(piece)
        staged = ParquetTable(copy, self.name)
        staged.notation, staged.typed, staged.annotations = self.notation, True, self.annotations
        if _ends_in_totals(staged):
            staged.rows -= 1
            staged.cuts = None if staged.cuts is None else np.minimum(staged.cuts, staged.rows)
            staged.notices = (f"The last row of {self.name} is a row of totals, and was left out.",)
        return staged


def _ends_in_totals(table: Table) -> bool:
    """A last row that is the sum of the rest, going by the first few columns that it has numbers in."""
    if table.rows < 5:
        return False
    last = next(table.batches(table.rows - 1, table.rows, 1, [], list(table.types))).others
    values = {name: float(table.notation.numbers(cell)[0][0]) for name, cell in last.items()}
    names = [name for name, value in values.items() if value and not np.isnan(value)][:8]
    sums = np.zeros(len(names))
    for batch in table.batches(0, table.rows - 1, BATCH_ROWS, [], names) if names else ():
        sums += [np.nansum(table.notation.numbers(batch.others[name])[0]) for name in names]
    summed = np.isclose(sums, [values[name] for name in names], rtol=1e-3)
    is_named = any(TOTAL.fullmatch(cell[0].as_py().strip()) for cell in list(last.values())[:2])
    blanks = sum(not cell[0].as_py().strip() for cell in last.values())
    if is_named:
        return bool(summed.any() or 0 < blanks == len(last) - 1)
    return bool(summed.sum() > len(names) / 2 and (summed.sum() > 1 or blanks))  # one sum may be chance
