"""From the late labels to a challenger, and to whether it beats the champion on the newest rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.deciding.comparing import MEASURES, Outcomes, Skill, paired, skill_of
from dshift.deciding.rules import Rule
from dshift.io.columns.classes import Classes
from dshift.io.formats.joined import ORIGIN, StackedTable
from dshift.io.location import Location
from dshift.io.rows import part_spans
from dshift.io.table import Table
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search.request import Request
from dshift.pipeline.settings import Settings
from dshift.pipeline.updating import recency
from dshift.pipeline.updating.gathering import Gathered
from dshift.pipeline.updating.marking import class_hashes
from dshift.pipeline.updating.thinned import ThinnedTable
from dshift.pipeline.updating.trial import Trial
from dshift.selection.quality import brier_scores
from dshift.selection.split import LEAST_OF_A_CLASS

SAMPLED_ROWS, SAMPLED_CELLS = 20_000, 2**21  # of the source, and of the labels, for choosing how the older rows count
SKILLED_Z, NOISE_SLOPE = 3.0, 0.3
NONE = np.zeros(0, bool)


class Answers(NamedTuple):
    proba: Array
    codes: Array
    labels: Array

    @property
    def skill(self) -> Skill:
        return skill_of(self.proba, self.labels)


@dataclass(frozen=True)
class Challenge:
    executor: Executor
    trial: Trial
    settings: Settings
    classes: Classes  # of the champion and of every label that stands
    costs: Rule | None  # the champion's rule, if that came from a file
    source_sizes: dict[Any, int]  # of the source's classes
    sources: Sequence[Table]
    corrected: Sequence[Array]  # for each of those, the rows whose labels the ledger replaces
    rows: Gathered
    work: Location

    def answers(self, model: Location | None, chosen: Array) -> Answers:
        """Of the model in this folder, or of the champion, on the chosen rows."""
        tasks = {
            str(i): partial(self.trial.answers, model, table, np.flatnonzero(flags), self.classes)
            for i, (table, flags) in enumerate(zip(self.rows.tables, self.rows.by_table(chosen), strict=True))
            if flags.any()
        }
        return Answers(*map(np.concatenate, zip(*self.executor.map("Labelling the newest rows", tasks), strict=True)))

    def _thinned(self, table: Table, rates: Array, dropped: Array) -> Table:
        first, settings = self.sources[0], self.settings
        # The champion's own columns were asked for already. Any other may be blank, unless it is a gene.
        spare = (*settings.ignore, *first.annotations, *(() if first.partial_overlap else first.types))
        defaults = dict.fromkeys((*spare, *filter(None, [settings.time])))
        defaults |= {name: value for name, value in ((settings.domain, table.name), (settings.weight, 1.0)) if name}
        defaults = {spelling: value for name, value in defaults.items() if (spelling := first.find(name))}
        return ThinnedTable(
            table, [*first.types, *first.embeddings], defaults, settings.label or "", self.classes, rates, dropped
        )

    @cached_property
    def _all(self) -> Array:
        return np.ones(len(self.classes))

    def schedule(self, held_out: Array, scored: Array, width: int) -> Array:
        """The rate at which to keep the rows of the source, and of each table. The held-out rows have no say."""
        rows, room = self.rows, max(2000, min(SAMPLED_ROWS, SAMPLED_CELLS // max(width, 1)))
        parts = [(0, table, room / sum(source.rows for source in self.sources), np.arange(0)) for table in self.sources]
        dropped, to_score = rows.by_table(held_out | ~rows.standing), rows.by_table(scored)
        for i, table in enumerate(rows.tables):
            size = room / 2 / (len(rows.tables) if rows.ages[i] else np.sum(rows.ages == 0))
            parts.append(
                (i + 1, self._thinned(table, self._all, dropped[i]), size / table.rows, np.flatnonzero(to_score[i]))
            )
        tasks, files = dict[str, Any](), list[tuple[int, Location]]()
        for part, table, share, always in parts:
            for span in part_spans(table.rows, width):
                files.append((part, self.work / "samples" / f"{len(files)}.npz"))
                tasks[str(len(tasks))] = partial(
                    self.trial.sample, table, span, share, always, self.classes, files[-1][1]
                )
        self.executor.map("Sampling", tasks)
        choices = recency.schedules(rows.ages)
        tasks = {str(i): partial(self.trial.losses, files, rates) for i, rates in enumerate(choices)}
        return choices[recency.choose(self.executor.map("Weighing the older rows", tasks))]

    def request(self, rates: Array, held_out: Array, has_target: bool) -> Request:
        """For the challenger's `select`. Its target, if the run had one, is the newest rows without their labels."""
        rows, newest = self.rows, int(np.sum(self.rows.ages == 0))
        in_full = np.repeat(rates[1:] == 1, [table.rows for table in rows.tables]) & rows.standing
        recent = [np.sum(rows.marks.labels[in_full] == label) for label in class_hashes(self.classes.values)]
        floors = np.zeros(len(self.classes))  # so that no class is forgotten
        for code, size in zip(self.classes.code_of(list(self.source_sizes)), self.source_sizes.values(), strict=True):
            floors[code] = LEAST_OF_A_CLASS / max(size, 1) if recent[code] < LEAST_OF_A_CLASS else 0
        parts = [
            self._thinned(table, np.maximum(floors, rates[0]), corrected)
            for table, corrected in zip(self.sources, self.corrected, strict=True)
            if rates[0] or floors.any()
        ]
        sets = [
            self._thinned(table, self._all * rate, dropped)
            for table, rate, dropped in zip(
                rows.tables, rates[1:], rows.by_table(held_out | ~rows.standing), strict=True
            )
            if rate
        ]
        tables = {"source": self._stacked([*parts, *sets])}
        if has_target:
            tables["target"] = self._stacked([self._thinned(table, self._all, NONE) for table in rows.tables[-newest:]])
        if self.settings.rule == "target-risk":
            tables["labeled"] = self._stacked(sets[-newest:])
        return Request(tables, self.settings, self.classes, self.costs)

    def _stacked(self, parts: Sequence[Table]) -> Table:
        stacked = StackedTable(parts, self.settings.ignore)
        if len(self.sources) == 1:  # else each table was a domain, and so is each set
            del stacked.types[ORIGIN]
        return stacked


def looks_like_noise(champion: Answers) -> bool:
    """To the champion, that is. So does a real change in what the labels mean."""
    return champion.skill.z < SKILLED_Z and champion.skill.slope < NOISE_SLOPE


def judged(rule: Rule, champion: Answers, challenger: Answers) -> dict[str, Any]:
    """It `wins` if it decides better, has probabilities that are no worse, and clearly knows something."""
    figures = paired(rule, Outcomes.of(champion.labels, challenger.codes, champion.codes, np.ones(len(champion.codes))))
    briers = [float(brier_scores(answers.proba, answers.labels).mean()) for answers in (challenger, champion)]
    skilled = challenger.skill.z >= SKILLED_Z
    return {
        "measure": MEASURES[rule.kind],
        "rows": figures["rows"],
        "challenger": figures["run"],
        "champion": figures["other"],
        "skilled": skilled,
        "wins": skilled and figures["difference"] > 0 and briers[0] <= briers[1],
    }
