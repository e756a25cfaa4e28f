"""Which of a job's earlier batches count as normal when a later one is checked.

Every batch that was not broken does, with or without labels, so gradual change never breaks a batch. One broken batch
never does. A change that lasts does, once labels show it to be harmless, or to be a new population.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dshift.adaptation.track_record import EarlierBatch
from dshift.data.files.location import Location
from dshift.lifecycle.drops import TOLERATED_RISE
from dshift.monitor.batches import RECENT, is_week_before
from dshift.monitor.findings import BREAKS, MAIN_HARM
from dshift.monitor.precedents import LASTING

MAX_SOUND_PRECEDENTS = 30
Json = dict[str, Any]


def read_precedents(
    earlier: Sequence[Json], scored: Sequence[Json], date: datetime.date, file_of: Callable[[str], Location]
) -> tuple[EarlierBatch, ...]:
    """Read what a history keeps of the latest batches, and of the latest sound ones however long ago those were.

    Args:
        earlier: The record of each of the job's earlier batches, oldest first.
        scored: Those of them whose labels have measured an error.
        date: The date of the batch that is being checked.
        file_of: Gives the file of a batch's columns, by the batch's fingerprint.
    """
    harmless, new_population = _lasting_changes(scored)
    checked = [record for record in earlier if record["checked"]]
    is_sound = [record["status"] != "broken" or record in harmless or record in new_population for record in checked]
    indices = {*np.flatnonzero(is_sound)[-MAX_SOUND_PRECEDENTS:].tolist(), *range(len(checked))[-RECENT:]}
    precedents = []
    for index in sorted(indices):
        record = checked[index]
        file = file_of(record["fingerprint"])
        if not file.exists():  # releases before 0.6 kept none
            continue
        is_recurring = not is_sound[index] and _is_only_a_step(record) and is_week_before(record, earlier, date)
        was_needless = is_recurring or record in new_population
        batch = EarlierBatch(
            content=file.read(),
            date=record["date"],
            is_of_today=record["date"] == str(date),
            is_sound=is_sound[index] or is_recurring,
            is_labeled=record in scored and not was_needless,
            repaired=() if was_needless else tuple(repair["name"] for repair in record.get("repairs") or ()),
        )
        precedents.append(batch)
    return tuple(precedents)


def _lasting_changes(scored: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """Return the labelled broken batches since the last sound one that join the reference, if there are several.

    Returns:
        Those whose predictions, repaired or not, were about as good as usual, or whose fault is too small to be the
        reason why they were not. And those that only took a step which no repair has helped with: that is a new
        population, and an update must learn it.
    """
    sound = [index for index, record in enumerate(scored) if record["score"]["status"] != "broken"]
    harmless = []
    new_population = []
    for record in scored[max(sound, default=-1) + 1 :]:
        usual_error = scored[sound[-1]]["score"]["error"]["value"] if sound else record["score"]["usual_error"]
        if record["score"]["error"]["value"] <= usual_error + TOLERATED_RISE or _is_minor(record):
            harmless.append(record)
        elif _is_only_a_step(record):
            new_population.append(record)
    return (harmless, new_population) if len(harmless) + len(new_population) >= LASTING else ([], [])


def _is_minor(record: Json) -> bool:
    """Return whether the columns that broke a batch have little harm between them. A step is judged apart."""
    severities = [column.get("severity") for column in record["columns"] if column["status"] == "broken"]
    return not _is_only_a_step(record) and all(severities) and BREAKS * sum(severities) < MAIN_HARM


def _is_only_a_step(record: Json) -> bool:
    """Return whether nothing broke a batch but changes that another population could make, such as in its size."""
    broken = [column for column in record["columns"] if column["status"] == "broken"]
    return all(column.get("may_be_drift") or column.get("fault") in ("short", "absent") for column in broken)
