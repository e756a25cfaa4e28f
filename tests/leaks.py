"""Awkward secrets, and a search for them in whatever was printed or stored."""

import contextlib
import io
import zipfile
from pathlib import Path

import pyarrow.parquet as pq

AWKWARD = [*"/ @:?#&=+'\"\\;[]%é!,", "%2F", "::", "//"]


class Secrets:
    """Makes secrets of random words with awkward characters between them. Any one word of a secret is a leak."""

    def __init__(self, rng):
        self.rng = rng
        self.words = []

    def word(self):
        self.words.append("".join(self.rng.choice(list("bcdfghjkmnpqrstvwxz"), 7)))
        return self.words[-1]

    def new(self, without=""):
        separators = [each for each in AWKWARD if each not in without]
        first, second = self.rng.choice(separators, 2)
        return f"{self.word()}{first}{self.word()}{second}{self.word()}"

    def found_in(self, content):
        content = content if isinstance(content, bytes) else content.encode()
        return [word for word in self.words if word.encode() in content.lower()]


def unpacked(content):
    """The bytes, followed by what they hold if they are an archive or Parquet. NumPy's wide strings are narrowed."""
    parts = [content, content.replace(b"\0", b"")]
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts += [unpacked(archive.read(name)) for name in archive.namelist()]
    if content.startswith(b"PAR1"):
        table = pq.read_table(io.BytesIO(content))
        parts.append(repr((table.schema.metadata, table.to_pylist())).encode())
    return b"\n".join(parts)


def stored_files(folder):
    """The name and the unpacked content of each file below a folder, by its path."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return {file: bytes(file) + unpacked(file.read_bytes()) for file in files}
