"""Working out from the options which of the source's columns a run wants, and for what.

This needs only the tables' headers and a few of their cells, so a misspelt or conflicting name is refused before any
pass over the data. Whether a wanted column is in fact usable is decided later, from its profile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dshift import registry
from dshift.candidates.specs import text_column
from dshift.candidates.user import module_hash
from dshift.data.features.labels import domain_column
from dshift.data.features.modality import Modality
from dshift.data.features.profile import can_profile
from dshift.data.features.roles import EMPTY, set_aside_notices
from dshift.data.tables.arrow_types import LogicalType, logical_type
from dshift.data.tables.table import ASKED_ROW_COLUMN, Table
from dshift.errors import InputError, quoted_list
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline.scan.detection import detect_modalities
from dshift.settings import Settings


@dataclass(frozen=True)
class WantedColumns:
    """The source's columns that a run wants, by what they are for. All names are as the source spells them.

    Attributes:
        label: The label's column.
        columns: The columns to profile: those of the pool, and those that a candidate names.
        pool: The columns that the general candidates draw on, which are `auto`, `subsets`, `linear` and users' maps.
        named: The columns that a candidate reads by name, which must therefore be usable.
        categorical: The columns that the user or the table declares to be categories.
        embeddings: The stored embeddings that some candidate reads.
        texts: The columns of text that a user's transformer is fitted on.
        notices: What the user should be told of the tables, and of the columns that are already set aside.
        domain: The column of domains.
        time: The column of times.
        group: The column that says which rows belong together.
        weight: The column of sample weights.
        modalities: A modality for each type of data that the tables hold, beyond numbers and categories.
        scores: The one among those that has the monitored model's columns, if there is such a model.
    """

    label: str | None
    to_profile: list[str]
    pool: list[str]
    named: set[str]
    categorical: list[str]
    embeddings: list[str]
    fitted_texts: list[str]
    notices: list[str]
    domain: str | None
    time: str | None
    group: str | None
    weight: str | None
    modalities: list[Modality]
    scores: "registry.score_modality.ScoresModality | None"


class _CandidateInputs(NamedTuple):
    """What the user's `--candidates` read.

    Attributes:
        columns: The ordinary columns that they name.
        embeddings: The stored embeddings that they name.
        texts: The columns of text that users' maps read.
        fitted_texts: Those of the texts that a transformer is fitted on. The other maps of text are encoders.
        needs_pool: Whether anything draws on the columns at large, and not only on some that it names.
    """

    columns: list[str]
    embeddings: list[str]
    texts: list[str]
    fitted_texts: list[str]
    needs_pool: bool


def wanted_columns(
    source: Table,
    others: Sequence[Table],
    settings: Settings,
    monitored: "registry.score_model.MonitoredModel | None" = None,
) -> WantedColumns:
    """Resolve the settings against the source's columns, and refuse a name that is absent or has two uses.

    Args:
        source: The source table.
        others: The run's other tables: the target, and its labelled rows.
        settings: The run's settings.
        monitored: The monitored model, if an update hands it on.
    """
    label = source.require(settings.label, "the label") if settings.label else None
    if label in source.embeddings:
        raise InputError(f"--label {label!r} is a 2-D array. The labels must be one column.")
    ignored = {source.require(name, "given to --ignore") for name in settings.ignore}
    metadata = _metadata_columns(source, settings, label)
    inputs = _candidate_inputs(source, settings)
    never_features = {label, *ignored, *metadata.values()}
    clashing = [name for name in (*inputs.columns, *inputs.texts, *inputs.embeddings) if name in never_features]
    if clashing:
        raise InputError(
            f"A candidate reads {quoted_list(clashing)}, which is the label or is ignored, "
            "as the domain, the time, the "
            "group and the weight are. Take it out of one of the two."
        )
    categorical = [source.require(name, "given to --categorical") for name in settings.categorical]
    declared_categorical = [
        name for name in source.types if name in source.declared_categorical and source.holds_numbers(name)
    ]

    # An annotation, such as a column of an AnnData's `obs`, is a feature only if the user asks for it.
    excluded = {*never_features, ASKED_ROW_COLUMN, REVIEW_WEIGHT, *(source.annotations - set(categorical))}
    if not settings.has_auto_candidates:  # `auto` may make features of its own from a text that a user's map reads
        excluded.update(inputs.texts)
    scores = None
    if settings.scores:
        taken = {*never_features, *inputs.columns, *inputs.texts, *categorical}
        scores = registry.score_modality.ScoresModality(source, others, settings, taken, monitored)
        excluded.update(scores.columns)
    pool = [name for name in source.types if name not in excluded] if inputs.needs_pool else []
    shared_embeddings = [name for name in source.embeddings if all(table.find(name) for table in others)]
    notices = [notice for table in (source, *others) for notice in table.notices]

    modalities = detect_modalities(source, others, pool, settings)
    for modality in modalities:
        pool = modality.ordinary_columns(pool)
        shared_embeddings = modality.usable_embeddings(shared_embeddings)
        notices += modality.notices
    pool = [name for name in pool if name not in inputs.texts]
    automatic_embeddings = (
        [name for name in shared_embeddings if name not in excluded] if settings.has_auto_candidates else []
    )
    unreadable = {name: _why_unreadable(source, name) for name in pool if not can_profile(source, name)}
    return WantedColumns(
        label=label,
        to_profile=[name for name in dict.fromkeys([*pool, *inputs.columns]) if can_profile(source, name)],
        pool=[name for name in pool if name not in unreadable],
        named=set(inputs.columns),
        categorical=[*categorical, *declared_categorical],
        embeddings=list(dict.fromkeys([*inputs.embeddings, *automatic_embeddings])),
        fitted_texts=list(dict.fromkeys(inputs.fitted_texts)),
        notices=notices + set_aside_notices(unreadable),
        domain=domain_column(source, settings.domain),
        time=metadata.get("time"),
        group=metadata.get("group"),
        weight=metadata.get("weight"),
        modalities=[*modalities, scores] if scores else modalities,
        scores=scores,
    )


def _metadata_columns(source: Table, settings: Settings, label: str | None) -> dict[str, str]:
    """Return the columns that the user named as the domain, the time, the group and the weight, by their option."""
    given = {"domain": settings.domain, "time": settings.time, "group": settings.group, "weight": settings.weight}
    columns = {option: source.require(name, f"given to --{option}") for option, name in given.items() if name}
    for option, name in columns.items():
        if name == label or name in source.embeddings:
            raise InputError(f"--{option} {name!r} is the label, or a 2-D array. Name another column.")
    return columns


def _candidate_inputs(source: Table, settings: Settings) -> _CandidateInputs:
    """Find what the `--candidates` read, and refuse a column where an embedding is meant, or the reverse."""
    columns: list[str] = []
    embeddings: list[str] = []
    texts: list[str] = []
    needs_pool = settings.reweight
    for spec in settings.specs:
        names = [source.require(name, f"given in {spec}") for name in spec.names(source.find)]
        reads_embeddings = spec.kind == "embedding"
        for name in names:
            if (name in source.embeddings) != reads_embeddings:
                raise InputError(
                    f"{spec}: {name!r} is the wrong kind of array. The embeddings are {quoted_list(source.embeddings)}."
                )
        if reads_embeddings:
            embeddings += names
        else:
            columns += names
        # A user's map that names no column of text reads the pool.
        text_columns = [text_column(function) for function in spec.user_maps().values()]
        texts += [source.require(name, f"the text that {spec} reads") for name in text_columns if name]
        needs_pool |= spec.kind in ("auto", "subsets", "linear") or None in text_columns
    fitted_texts = [source.require(name, "a text") for spec in settings.specs for name in spec.texts_of_unfitted_maps()]
    return _CandidateInputs(columns, embeddings, texts, fitted_texts, needs_pool)


def _why_unreadable(table: Table, name: str) -> str:
    """Return the reason to set aside a column that is neither numbers nor text, with how to make it usable."""
    meaning = logical_type(table.types[name])
    if meaning == LogicalType.NULL:
        return EMPTY
    fixes = {
        LogicalType.VECTOR: "pad its lists to one length",
        LogicalType.BYTES: "decode it, or name it with --image",
        LogicalType.OTHER: "give each of its fields a column",
    }
    fix = fixes.get(meaning, "store it as numbers, or give it to `auto` in every table")
    return f"{meaning} (to use it, {fix})"


def user_code_fingerprints(settings: Settings) -> list[str]:
    """Return a fingerprint of each module of the user's maps, so that editing one counts as a change of settings."""
    return [module_hash(spec.argument) for spec in settings.specs if spec.user_maps()]
