"""From a choice to a saved model: fit the members, embed the source for each, and prepare their engines."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.io import model_file, records
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.model_file import SavedModel
from dshift.maps.recipe import Recipe
from dshift.neighbors.audit import Audit, prepare
from dshift.neighbors.index import Points
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.rows import Part
from dshift.pipeline.search.choice import Choice
from dshift.pipeline.search.study import Study, embed
from dshift.selection.classifier import Member
from dshift.selection.committee import Seat
from dshift.selection.evidence import Evidence, tuned_map


class _Seated(NamedTuple):
    place: int
    recipe: Recipe
    seat: Seat
    k: int
    radius: float


def member_file(study: Study, seat: int) -> Location:
    return study.work / "members" / f"{seat}.npz"


def save(
    executor: Executor,
    study: Study,
    choice: Choice,
    recipes: Sequence[Recipe],
    evidence: Sequence[Evidence],
    classes: Classes,
    folder: Location,
) -> list[Audit | None]:
    seats = list(enumerate(choice.seats))
    groups: dict[str, list[_Seated]] = {}
    for i, seat in seats:
        recipe = recipes[seat.candidate]
        seated = _Seated(i, recipe, seat, choice.ks[i], evidence[seat.candidate].radius)
        groups.setdefault(recipe.shared_work or str(i), []).append(seated)
    fitting = {key: partial(_fit_members, study, group, choice.fitted_on) for key, group in groups.items()}
    executor.map("Fitting the model", fitting, study.work / "fitted")
    tasks = {
        str(part.start): partial(_embed_part, study, len(seats), choice.final, part, folder)
        for part in study.source.parts
    }
    written = executor.map("Embedding the source", tasks, study.work / "embedded")
    rows = [[name for part in written for name in part[i]] for i, _ in seats]

    count, queries = choice.final[1] - choice.final[0], study.target.count if study.target else 0
    preparing = {}
    for i, seat in seats:
        engine = study.engine_for(count, evidence[seat.candidate].dimensions, queries)
        if engine != "exact":
            preparing[str(i)] = partial(_prepare, study, i, engine, folder, rows[i])
    found = dict(
        zip(preparing, executor.map("Preparing and auditing engines", preparing, study.work / "engines"), strict=True)
    )
    audits = [found.get(str(i)) for i, _ in seats]
    engines = [f"engine-{i}.npz" if audit and audit.engine != "exact" else None for i, audit in enumerate(audits)]
    executor.one("Saving the model", partial(_assemble, study, classes, rows, engines, folder))
    return audits


def _fit_members(study: Study, group: Sequence[_Seated], fitted_on: int | None) -> None:
    sample = study.sample(group[0].recipe.inputs, target_labels=study.settings.rule == "auto")
    for place, recipe, seat, k, radius in group:
        seen = np.arange(min(fitted_on, len(sample.labels))) if fitted_on and recipe.supervised else None
        fitted = tuned_map(recipe, study.fit(recipe, sample, seen), sample, np.arange(len(sample.labeled)))
        dimensions = fitted.embed(sample.source[:1], "source").shape[1]
        voters = fitted.embed(sample.labeled, "target") if seat.label_share else np.zeros((0, dimensions), np.float32)
        labels = sample.labeled_labels[: len(voters)]
        member = Member(recipe.name, fitted, dimensions, k, seat.weight, radius, seat.label_share, voters, labels)
        records.save(member_file(study, place), member)


def _embed_part(study: Study, seats: int, ranks: tuple[int, int], part: Part, folder: Location) -> list[list[str]]:
    members: list[Member] = [records.load(member_file(study, i)) for i in range(seats)]
    schema = study.schema.only([name for member in members for name in member.map.inputs])
    files: list[list[str]] = [[] for _ in members]
    for block in filter(len, study.source.scan(schema, *ranks, [part])):
        for i, member in enumerate(members):
            files[i].append(f"rows-{i}-{block.positions[0]}.npz")
            records.save(folder / files[i][-1], embed(member.map, schema, block, "source"))
    return files


def _prepare(study: Study, seat: int, engine: str, folder: Location, files: list[str]) -> Audit:
    member: Member = records.load(member_file(study, seat))
    sample = study.sample(member.map.inputs)
    queries = member.map.embed(sample.seen_target if len(sample.seen_target) else sample.source, "target")
    points = Points.join(list(model_file.load_rows(folder, files)))
    approximation, audit = prepare(engine, points, study.classes, member.k, queries, study.settings.seed)
    if approximation:
        records.save(folder / f"engine-{seat}.npz", approximation)
    return audit


def _assemble(
    study: Study, classes: Classes, rows: list[list[str]], engines: list[str | None], folder: Location
) -> None:
    members = [records.load(member_file(study, i)) for i in range(len(rows))]
    schema = study.schema.only([name for member in members for name in member.map.inputs])
    model_file.save_model(folder, SavedModel(schema, classes, study.source.label or "", members, rows, engines))
    model_file.verify(folder)  # what an earlier attempt wrote may have been damaged since
