"""This module adds labelled rows to a run's ledger.

An entry holds just the rows that are new, or whose label or values have changed.
"""

import datetime
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.features.labels import UNLABELED, Classes
from dshift.data.features.read_counts import ReadCounts
from dshift.data.features.rows import partition_spans
from dshift.data.features.schema import Schema
from dshift.data.files import overwriting, records
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.data.tables.views import SubsetTable
from dshift.errors import InputError, quoted_list
from dshift.lifecycle.ledger import Ledger, LedgerEntry, SetAsideReason
from dshift.lifecycle.scoring.accounting import is_placeholder
from dshift.lifecycle.scoring.joining import read_hashed_keys
from dshift.lifecycle.updates.marks import (
    MARKS_FILE,
    Marker,
    Marks,
    StoredMarks,
    are_scrambled,
    chance_of_a_twin,
    class_hashes,
    dated,
    earlier_rows,
    identified,
    is_among,
    row_ids,
    stored_marks,
    telling_columns,
)
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.row_copies import columns_to_copy, open_copy, write_copies
from dshift.pipeline.scan.staging import stage_table
from dshift.runtime.attempt import refuse_changed_inputs
from dshift.runtime.executor import Executor
from dshift.settings import Settings, fingerprint_of

SAMPLED_ROWS = 5000  # that show how often rows are alike by chance


@dataclass(frozen=True)
class Labelled:
    """A table with its labels, or a batch with the labels that have come for some of its rows.

    Attributes:
        table: The table or the batch.
        mark: A fingerprint, which is the same if the same rows and labels are given again.
        batch: The name of the history's batch that the rows are of, if that is known.
        date: That batch's date.
        key: The table's column of keys, if it has its own labels and is of a batch.
        rows: The sorted positions of the rows that have labels, if those are given beside the table.
        ids: Those rows' ids.
        id_hashes: Their hashes of a column that is named like an id, which the table may have lost.
        labels: Their labels.
        weights: Their weights in the batch's review queue, if they are of one.
        is_whole: Whether the rows are known to represent their batch, as they do if it has few others.
        given_to_select: Whether these are the target labels of the original selection.
    """

    table: Table
    mark: str
    batch: str | None = None
    date: str | None = None
    key: str | None = None
    rows: Array | None = None
    ids: Array | None = None
    id_hashes: Array | None = None
    labels: pa.Array | None = None
    weights: pa.Array | None = None
    is_whole: bool = False
    given_to_select: bool = False

    def joined_to(self, staged: Table, model: FittedModel) -> Table:
        """Return the labelled rows of a seekable form of its table, with a batch's late labels joined to them."""
        if self.rows is None:
            return staged
        table = pad_missing_columns(model, staged)  # it was labelled without those columns, and found sound
        beside = {model.label: self.labels} | ({REVIEW_WEIGHT: self.weights} if self.weights else {})
        return SubsetTable(table, [*table.types, *table.embeddings], self.rows, beside)

    @classmethod
    def of(cls, table: Table) -> "Labelled":
        """Wrap a table that has its own label column. If `score` wrote it, its seal says which batch it is of."""
        mark = fingerprint_of("labels", table.fingerprint(), table.read_options)
        note = overwriting.sealed_note(table.location) if table.location and not table.is_live else None
        key = note and table.find(note["key"])
        if not (note and key):
            return cls(table, mark)
        return cls(
            table,
            fingerprint_of(mark, note),
            note["batch"],
            note["date"],
            key,
            is_whole=note.get("is_fair_sample", False),
        )


@dataclass(frozen=True)
class _Read:
    """This class holds a table that has been read, with its rows' marks and the count of each label."""

    table: Table
    marks: Marks
    counts: Counter[Any]


@dataclass(frozen=True)
class Recorder:
    """A recorder deduplicates labelled rows against the source and the ledger, and records what is new."""

    executor: Executor
    ledger: Ledger
    model: FittedModel
    settings: Settings
    sources: dict[str, Table]  # seekable, and by their fingerprints
    work: Location
    by_job: bool  # a job never brings back what was set aside, so that it never undoes a rollback

    def record(self, given: Sequence[Labelled]) -> list[LedgerEntry]:
        """Add an entry for each table that has new rows or changed labels, and return those entries."""
        entries = self.ledger.entries()
        marked, unmarked = ([entry for entry in entries if (MARKS_FILE in entry.files) == has] for has in (True, False))
        stored = stored_marks(marked)
        source = next(iter(self.sources.values()))
        columns = stored[0].columns if stored else telling_columns(self.model.schema, source, self.settings.time)
        marker = Marker(columns, self.model.label, self.settings.time, self.model.classes)
        if self.by_job:
            marker = replace(marker, is_usable=partial(_is_usable_by_job, self.model.classes, _has_costs(self.model)))
        old = [Labelled(open_copy(entry.folder, entry.record), entry.identity) for entry in unmarked]  # of format 1
        if not (read := self._read(marker, old, given)):
            return []
        new = Marks.joined([each.marks for each in read])
        rows = sum(table.rows for table in self.sources.values()) + sum(len(each.marks) for each in stored)
        sampled = min(1.0, SAMPLED_ROWS / rows)
        known = _Known(self._of_source(replace(marker, is_usable=None), new, sampled), sampled)
        with_dates = [dated(each.marks, entry.record.get("date")) for entry, each in zip(marked, stored, strict=True)]
        known.add_stored(marked, with_dates, new, self.by_job)

        for entry, each in zip(unmarked, read, strict=False):
            marks = known.compared(each.marks)[0]
            self._save(entry.folder, columns, each, marks)
            known.add(marks.take(marks.standing & (not entry.set_aside_reason)))
        confirmed = confirmed_labels(self.model, marked, stored)
        additions = []
        for labelled, each in zip(given, read[len(old) :], strict=True):
            marks, is_news, is_scrambled = known.compared(each.marks)
            if not self.by_job:  # a person confirms a new class by giving its rows, even if a job has brought them
                is_news |= (marks.labels != 0) & ~is_among(marks.labels, class_hashes(confirmed))
            if is_news.any():
                additions.append((labelled, replace(each, marks=marks), np.flatnonzero(is_news), is_scrambled))
                known.add(marks.take(is_news & (not is_scrambled)))
        refuse_changed_inputs([labelled.table for labelled in given])
        return self._add(entries, columns, additions, known.source_ids)

    def _read(self, marker: Marker, old: Sequence[Labelled], given: Sequence[Labelled]) -> list[_Read]:
        """Compute the marks of each table, and validate the tables that are newly given.

        Bad input ends here, before anything is recorded.
        """
        everything = [*old, *given]
        tables = [self._table(labelled) for labelled in everything]
        tasks = {
            str(i): partial(
                _checked, marker, self.model.schema if i >= len(old) else None, table, each.batch or each.mark
            )
            for i, (each, table) in enumerate(zip(everything, tables, strict=True))
        }
        read = []
        answers = self.executor.map("Checking the labels", tasks)
        for i, (labelled, table, (marks, counts)) in enumerate(zip(everything, tables, answers, strict=True)):
            if i >= len(old):
                counts = self._checked_labels(marker, labelled, table, counts)
            if labelled.batch:
                marks = _with_batch_ids(marks, labelled, table)
            read.append(_Read(table, marks, counts))
        return read

    def _checked_labels(self, marker: Marker, labelled: Labelled, table: Table, counts: Counter[Any]) -> Counter[Any]:
        """Refuse labels that the model cannot take, and return the counts of those that are to be recorded."""
        if not counts:
            raise InputError(
                f"The label {self.model.label!r} of {table.name} is blank in every row. Update once some are filled in."
            )
        unusable = [label for label in counts if marker.is_usable and not marker.is_usable(label)]
        if unusable:
            count = sum(counts.pop(label) for label in unusable)
            logging.getLogger("dshift").warning(
                "%s labels of %s are not learned, since %s cannot be classes of this model.",
                f"{count:,}",
                table.name,
                quoted_list(unusable),
            )
        # The few labels of a batch that have come so far may all be of a new class, so only a whole table must match.
        is_whole_table = labelled.rows is None and counts
        spelled = counts if is_whole_table else counts + Counter(self.model.classes.values)
        classes = survey.with_target_classes(self.model.classes, table, spelled)[0]
        if _has_costs(self.model) and (new := new_classes(self.model, classes)):
            raise InputError(f"The run has no costs for the labels {quoted_list(new)}. Mend them, or select again.")
        return counts

    def _table(self, labelled: Labelled) -> Table:
        """Return the labelled rows as a seekable table, with a batch's late labels joined to it."""
        table = stage_table(self.executor, labelled.table, self.work / labelled.mark)
        return labelled.joined_to(table, self.model)

    def _of_source(self, marker: Marker, new: Marks, sampled: float) -> Marks:
        """Return the marks of the source's rows that may be among the new ones, and of a sample of the rest."""
        records.save(file := self.work / "new.npz", new)
        tasks = {
            f"{series}-{span[0]}": partial(marker.relevant, table, span, series, file, sampled)
            for series, table in self.sources.items()
            for span in partition_spans(table.rows, len(marker.columns))
        }
        return Marks.joined(self.executor.map("Looking for the rows in the source", tasks))

    def _save(self, folder: Location, columns: list[str], read: _Read, marks: Marks) -> None:
        """Write an entry's file of marks, with the hashed columns and the classes."""
        classes = self.model.classes.extended(list(read.counts))
        records.save(folder / MARKS_FILE, {"columns": columns, "classes": list(classes.values), "marks": marks})

    def _add(
        self,
        entries: Sequence[LedgerEntry],
        columns: list[str],
        additions: Sequence[tuple[Labelled, _Read, Array, bool]],
        source_ids: Array,
    ) -> list[LedgerEntry]:
        """Copy each addition's rows into a new ledger entry, commit it, and return the entries.

        An addition is a labelled table, what was read from it, the indices of its new rows, and whether its labels
        look shuffled.
        """
        state = fingerprint_of([(entry.folder.name, entry.set_aside_reason) for entry in entries], self.by_job)
        identities = []
        for labelled, *_ in additions:
            identities.append(state := fingerprint_of(state, labelled.mark))
        folders = self.ledger.new_entry_folders(identities, entries)
        source = next(iter(self.sources.values()))
        tables = {}
        for folder, (_, read, rows, _) in zip(folders, additions, strict=True):
            kept = columns_to_copy(read.table, [*source.types, *source.embeddings], self.settings)
            tables[folder] = SubsetTable(read.table, kept, rows)
        numeric = [each.name for each in self.model.schema.features if each.kind == "number" and not each.derived]
        described = write_copies(self.executor, tables, self.model.label, self.work, numeric=numeric)
        added = []
        came = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        for folder, record, (labelled, read, rows, is_scrambled) in zip(folders, described, additions, strict=True):
            self._save(folder, columns, read, marks := read.marks.take(rows))
            if is_scrambled:
                LedgerEntry(folder, {}).set_aside(SetAsideReason.SCRAMBLED)
            record |= {"table": labelled.mark, "came": came, "batch": labelled.batch, "date": labelled.date}
            record |= {"given_to_select": labelled.given_to_select, "whole": labelled.is_whole, "by_job": self.by_job}
            record |= {"corrects_source": bool(is_among(marks.ids, source_ids).any())}
            added.append(LedgerEntry.commit(folder, record))
        return added


def _checked(marker: Marker, schema: Schema | None, table: Table, series: str) -> tuple[Marks, Counter[Any]]:
    """Return a table's marks and label counts, after checking that the model can read its values.

    No text or picture is encoded for that check.
    """
    if schema:
        batches = schema.read(table, (0, table.rows), choose=lambda batch: np.arange(0))
        sum((encoded.counts for encoded in batches), ReadCounts()).refuse_unreadable_columns(table.rows)
    return marker.marks(table, (0, table.rows), series)


def _with_batch_ids(marks: Marks, labelled: Labelled, table: Table) -> Marks:
    """Return the marks of a batch's labelled rows, with ids that are made of the batch's name and their keys."""
    ids = labelled.ids
    if ids is None:
        assert labelled.batch and labelled.key
        ids = row_ids(labelled.batch, read_hashed_keys(table, labelled.key).beside_text)
    positions = marks.positions if labelled.rows is None else labelled.rows.astype(np.uint64)
    keys = marks.keys if labelled.id_hashes is None else labelled.id_hashes
    return dated(replace(marks, ids=ids, keys=keys, positions=positions), labelled.date)


def _has_costs(model: FittedModel) -> bool:
    """Return whether the model decides by a table of costs, which has no place for a new class."""
    return bool(model.threshold_sample and model.threshold_sample.rule.kind == "costs")


def _is_usable_by_job(classes: Classes, has_costs: bool, label: Any) -> bool:
    """Return whether a label is a class or could become one. A job passes over any other, and goes on."""
    if classes.codes_for([label]) != [UNLABELED]:
        return True
    return not (has_costs or is_placeholder(label) or classes.extended([label]) == classes)


def confirmed_labels(model: FittedModel, entries: Sequence[LedgerEntry], stored: Sequence[StoredMarks]) -> list[Any]:
    """Return the model's classes, and the labels of those entries that a person gave and a job did not."""
    by_hand = [each for entry, each in zip(entries, stored, strict=True) if not entry.record.get("by_job")]
    return list(dict.fromkeys([*model.classes.values, *(label for each in by_hand for label in each.classes)]))


def new_classes(model: FittedModel, classes: Classes) -> list[Any]:
    """Return the classes that the model does not have."""
    return [value for value in classes.values if value not in model.classes.values]


class _Known:
    """This class tracks the rows that the run has already had, as far as they matter to the new ones."""

    def __init__(self, of_source: Marks, sampled: float) -> None:
        """Start from the marks of the source's rows, of which the share `sampled` is a random sample."""
        self.source_ids = of_source.ids
        self._sampled = sampled
        self._standing = of_source.take(of_source.standing)
        self._aside = list[Marks]()

    def add_stored(self, entries: Sequence[LedgerEntry], marks: Sequence[Marks], new: Marks, with_aside: bool) -> None:
        """Add the rows of the ledger's entries that matter to the new ones.

        If `with_aside` is set, entries that were rolled back, or looked shuffled or like noise, are remembered too,
        so that their rows do not count as new.
        """
        if live := [each for entry, each in zip(entries, marks, strict=True) if not entry.set_aside_reason]:
            self.add(Marks.joined(live).relevant_to(new, self._sampled))
        for entry, each in zip(entries, marks, strict=True):
            if with_aside and entry.set_aside_reason not in (None, SetAsideReason.REFUSED, SetAsideReason.PICKED):
                self._aside.append(each)

    def add(self, marks: Marks) -> None:
        """Add rows, whose labels replace any earlier labels of the same rows."""
        joined = Marks.joined([self._standing, marks])
        self._standing = joined.take(joined.standing)

    def compared(self, new: Marks) -> tuple[Marks, Array, bool]:
        """Compare new rows with the known ones.

        Returns:
            The rows' marks under their lasting ids; whether each row is new, revised or relabelled; and whether
            their labels look like the earlier ones, shuffled.
        """
        known = self._standing
        chance = chance_of_a_twin(known, self._sampled)
        places = earlier_rows(new, known, chance)
        earlier = np.append(known.labels, np.uint64(0))[places]
        is_revised = (places >= 0) & (new.contents != np.append(known.contents, np.uint64(0))[places])
        is_news = (new.labels != 0) & ((new.labels != earlier) | is_revised)
        relabelled = (new.labels != 0) & (earlier != 0)
        is_scrambled = are_scrambled(new.labels[relabelled], earlier[relabelled])
        for aside in self._aside:  # one that is corrected comes back whole, or only its slips would be learned
            found = earlier_rows(new, aside, chance)
            ours = new.take(found >= 0)
            theirs = aside.take(found[found >= 0])
            if np.array_equal(ours.labels, theirs.labels) and np.array_equal(ours.contents, theirs.contents):
                is_news &= found < 0
        return identified(new, known, places, chance), is_news, is_scrambled
