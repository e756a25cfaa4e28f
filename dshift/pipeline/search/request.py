"""A request to `select`, and the checks that come before any work."""

from dataclasses import dataclass
from functools import cached_property

from dshift.deciding.rules import Rule
from dshift.errors import InputError
from dshift.io.columns.classes import Classes
from dshift.io.table import Table
from dshift.neighbors.inverted_file import require_faiss
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.columns import Features, Wanted, features_of, wanted_columns
from dshift.pipeline.settings import Settings


@dataclass(frozen=True)
class Request:
    tables: dict[str, Table]  # "source", and perhaps "target" and "labeled"
    settings: Settings
    classes: Classes | None = None  # an update passes these two on, so that its challenger means by them what the
    rule: Rule | None = None  # champion does, however the late labels are spelled and wherever the costs now are

    @property
    def source(self) -> Table:
        return self.tables["source"]

    @property
    def others(self) -> list[Table]:
        return [table for role, table in self.tables.items() if role != "source"]

    @cached_property
    def wanted(self) -> Wanted:
        return wanted_columns(self.source, self.others, self.settings)


def look_ahead(request: Request) -> Features:
    """The features, going by the source's first rows. Most bad input ends here."""
    settings, tables = request.settings, request.tables
    if (settings.reweight or settings.rule == "contraction") and "target" not in tables:
        asking = "--reweight" if settings.reweight else "--rule contraction"
        raise InputError(f"{asking} needs unlabelled target rows. Give --target.")
    if settings.rule == "target-risk" and "labeled" not in tables:
        raise InputError("--rule target-risk needs labelled target rows. Give --target-labeled.")
    if settings.adapt == "always" and settings.is_plain("labeled" in tables):
        raise InputError("A plain vote, as under a named --rule or a fixed --k, is never adapted. Leave out --adapt.")
    if settings.engine == "faiss":
        require_faiss()
    for table in tables.values():
        survey.refuse_empty(table)
    wanted = request.wanted
    if "labeled" in tables:
        tables["labeled"].require(wanted.label or "", "the label")
    drafts = [feature for claim in wanted.claims for feature in claim.drafts()]
    features = features_of(request.source, wanted, survey.glimpse(request.source, wanted), settings, True, drafts)
    for table in request.others:
        features.certain.spellings(table)
    return features
