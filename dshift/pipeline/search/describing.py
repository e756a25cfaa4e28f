"""The task that looks at the data for people: pictures, shifted columns, leaks, and rows worth labelling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.io import records
from dshift.io.location import Location
from dshift.io.model_file import POOL
from dshift.maps.feature_map import FeatureMap
from dshift.maps.recipe import Recipe
from dshift.pipeline.search.saving import member_file
from dshift.pipeline.search.study import Study
from dshift.selection import description
from dshift.selection.asking import pool_of
from dshift.selection.evidence import held_out_quality, source_index

POOL_VOTERS = 3  # of the committee, and as many rivals
POOL_K = 15


def describe(
    study: Study, seats: int, chosen: Recipe, k: int, rivals: Sequence[Recipe], model: Location
) -> dict[str, Any]:
    maps: list[FeatureMap] = [records.load(member_file(study, i)).map for i in range(min(seats, POOL_VOTERS))]
    views: dict[str, Any] = {
        "after": description.after(maps[0], study.sample(maps[0].inputs)),
        "quality": held_out_quality(chosen, study.sample(chosen.inputs), k, study.fit),
        "before": None,
        "shifts": [],
        "leaks": {},
    }
    if columns := [feature.name for feature in study.schema.features if feature.kind in ("number", "category")]:
        sample, layout = study.sample(columns), study.layout(columns)
        views |= description.of_columns(sample, layout)
    if study.target:
        maps += [study.fit(recipe, study.sample(recipe.inputs), None) for recipe in rivals[:POOL_VOTERS]]
        shares, places = [], []
        for fitted in maps:
            own = study.sample(fitted.inputs)
            places.append(fitted.embed(own.target, "target"))
            shares.append(source_index(fitted.embed(own.source, "source"), own).vote(places[-1], POOL_K).shares)
        rows, labeled = (sample.target, sample.labeled) if columns else (places[0], _labeled(study, maps[0]))
        records.save(model / POOL, pool_of(study.blocks()["target"].positions[: len(rows)], rows, labeled, shares))
    return views


def _labeled(study: Study, fitted: FeatureMap) -> Array:
    rows = study.sample(fitted.inputs).labeled
    return fitted.embed(rows, "target") if len(rows) else np.zeros((0, 0))
