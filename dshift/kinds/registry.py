"""The kinds of column. General code reaches them through this module alone."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dshift.adapt.classifier import Space
from dshift.adapt.source import Geometry
from dshift.arrays import Array
from dshift.candidates.specs import Spec
from dshift.errors import InputError, listing
from dshift.features.roles import GROUP_NAME
from dshift.features.schema import Schema
from dshift.kinds.cells import CellsClaim
from dshift.kinds.claim import Claim
from dshift.kinds.dates import DatesClaim, DurationsClaim
from dshift.kinds.encoders import EncodersClaim
from dshift.kinds.novelty import ClassSpace
from dshift.kinds.pretrained import IMAGE, TEXT, Embedded
from dshift.kinds.text_columns import TextClaim, is_free_text
from dshift.options import Options
from dshift.tables.pictures import holds_pictures, picture_marks
from dshift.tables.sampling import sampled_cells
from dshift.tables.table import Table
from dshift.tables.values import is_number

ABSENT: dict[str, Any] = {"genes": None, "encoders": []}  # the keys of `result.json` of a kind that the tables lack


def claims_on(source: Table, others: Sequence[Table], columns: list[str], options: Options) -> list[Claim]:
    """`columns` are the source's that could be features."""
    if source.partial_overlap:
        return [CellsClaim(source, others, columns, options)]
    named = {
        source.require(name, f"given to --{kind}"): kind for kind in (TEXT, IMAGE) for name in getattr(options, kind)
    }
    learned = options.rule == "auto" and "auto" in options.candidates
    if not learned and (named or options.encoders):
        raise InputError("--text, --image and --encoder need the `auto` candidates and rule. Add --candidates auto.")
    if clash := [name for name in named if name not in columns and name not in source.annotations]:
        raise InputError(f"{listing(clash)} is named as text or pictures, and has another use. Name it once.")
    user_maps = {
        name: source.require(column, f"the text that {name} reads")
        for text in options.candidates
        for name, column in Spec.parse(text).text_encoders().items()
    }
    for table in others:
        for name in (*named, *user_maps.values()):
            table.require(name, "the model reads it: add it, or select again with --ignore")

    taken = {source.find(name) for name in options.categorical} | set(named)
    offered = [*columns, *filter(None, [options.time and source.find(options.time)])] if learned else []
    offered = [name for name in offered if name not in taken and all(table.find(name) for table in others)]
    unnumbered = [name for name in offered if not is_number(source.types[name])]
    cells = sampled_cells(source, list(dict.fromkeys([*unnumbered, *named, *user_maps.values()])))
    dates = DatesClaim(
        source, {name: cells[name] for name in offered if name in cells}, options.time and source.find(options.time)
    )
    durations = DurationsClaim({name: cells[name] for name in offered if name in cells and name in columns})
    timed = {*dates.columns, *durations.columns}
    media = {name: _medium(name, cells[name]) for name in offered if name in cells and name not in timed} | named
    media = {name: medium for name, medium in media.items() if medium}

    claims: list[Claim] = [claim for claim in (dates, durations) if claim.columns]
    if texts := {name: cells[name] for name, medium in media.items() if medium == TEXT}:
        claims.append(TextClaim(texts))
    if options.encoders or user_maps:
        claims.append(EncodersClaim(cells, media if options.encoders else {}, user_maps, options))
    if not options.encoders and (pictures := [name for name, medium in media.items() if medium == IMAGE]):
        mend = f"{listing(pictures)} holds pictures, which need an encoder. Try --encoder timm/resnet18.a1_in1k."
        if set(pictures) & set(named) or set(columns) <= set(media):
            raise InputError(mend)
        claims.append(Claim(pictures, [f"Set aside: {mend}"]))
    return claims


def marks_beside(schema: Schema, table: Table) -> list[str]:
    """Fingerprints of what a model with this schema reads for the table, beyond its cells."""
    embedded = [feature.derived for feature in schema.features if isinstance(feature.derived, Embedded)]
    return picture_marks(table, dict.fromkeys(each.inputs[0] for each in embedded if each.encoder.medium == IMAGE))


def _medium(name: str, cells: pa.Array) -> str:
    return IMAGE if holds_pictures(cells) else TEXT if is_free_text(cells, bool(GROUP_NAME.search(name))) else ""


def space_of(geometry: Geometry, encoded: Array, labels: Array, classes: int) -> Space | None:
    """One that is finer than an index, for classes that are tight enough to be aligned one by one."""
    centres = geometry.source.centres
    return ClassSpace.of(centres, encoded, labels, classes) if centres else None
