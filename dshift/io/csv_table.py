"""CSV files. Every cell is kept as typed; what is a number is decided later, from the whole column."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dshift.errors import InputError, StorageError
from dshift.io.csv_layout import CsvOptions, layout_of
from dshift.io.location import Location
from dshift.io.parquet import ParquetTable
from dshift.io.table import ASKED, Batch, Table, rebatch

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
            with self.location.fs.open(self.location.url, "rb", compression="infer") as content:
                yield content
        except (UnicodeError, LookupError, pa.ArrowInvalid) as error:
            if isinstance(error, pa.ArrowInvalid) and "UTF8" not in str(error):
                raise InputError(f"{self.name}: {error}. Mend that line, or set --separator or --skip-rows.") from error
            raise InputError(
                f"{self.name} is not {self._options.encoding} text. Save it as UTF-8 CSV, or name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16."
            ) from error
        except (OSError, EOFError) as error:
            # A decompressor's error has no errno. One that has is the storage's, and may pass.
            raise (StorageError if getattr(error, "errno", None) else InputError)(
                f"Cannot read {self.name}: {error}"
            ) from error

    def _pieces(self) -> Iterator[pa.Table]:
        layout, blank = self._layout, " \t" + self._layout.separator
        with self._opened() as content:
            reader = pyarrow.csv.open_csv(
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
            for piece in reader:
                filled = functools.reduce(pc.or_, (pc.not_equal(pc.utf8_trim_whitespace(c), "") for c in piece.columns))
                yield pa.table([_unguarded(column) for column in piece.filter(filled).columns], layout.names)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        for batch in rebatch(self._pieces() if self.rows else (), 0, size, numbers, others):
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
        staged.notation, staged.typed = self.notation, True
        return staged


def _unguarded(column: pa.Array) -> pa.Array:
    """Without the apostrophe that keeps a spreadsheet from running a cell, as in the files that dshift writes."""
    if not pc.any(pc.starts_with(column, "'")).as_py():
        return column
    return pc.replace_substring_regex(column, "^'([-+=@])", r"\1")
