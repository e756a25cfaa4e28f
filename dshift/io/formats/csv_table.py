"""CSV files. Every cell is kept as typed; what is a number is decided later, from the whole column."""

import contextlib
import csv
import functools
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dshift.errors import InputError, StorageError
from dshift.io.formats.arrow_columns import rebatch
from dshift.io.formats.csv_layout import CsvOptions, layout_of, squeezed_lines
from dshift.io.formats.parquet import ParquetTable
from dshift.io.location import Location
from dshift.io.table import ASKED, BATCH_ROWS, Batch, Table
from dshift.io.values import TOTAL, unguarded

HEAD_LINES = 200
BLOCK_BYTES = 2**22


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
