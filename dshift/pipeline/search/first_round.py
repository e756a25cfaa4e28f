"""The round that every rule begins with: each candidate weighed on the sample."""

from collections.abc import Sequence
from functools import partial

from dshift.arrays import Array
from dshift.maps.recipe import Recipe
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search.plan import batched, first_round_batch
from dshift.pipeline.search.study import Study
from dshift.selection.evidence import Evidence, held_out, weigh
from dshift.selection.loss import HeldOut


def weigh_all(executor: Executor, study: Study, recipes: Sequence[Recipe]) -> tuple[list[Evidence], HeldOut, Array]:
    """The first round: each candidate's evidence, the source rows it speaks of, and the target's labels."""
    groups = batched(recipes, first_round_batch(len(recipes)))
    tasks = {str(group[0]): partial(_weigh_group, study, [recipes[i] for i in group]) for group in groups}
    answers = executor.map(f"Weighing {len(recipes):,} candidates", tasks, study.work / "evidence")
    found = {
        i: evidence
        for group, answer in zip(groups, answers, strict=True)
        for i, evidence in zip(group, answer, strict=True)
    }
    scored, truth = executor.one("Counting classes", partial(_sample_labels, study, recipes[0]), study.work / "labels")
    return [found[i] for i in range(len(recipes))], scored, truth


def _weigh_group(study: Study, recipes: Sequence[Recipe]) -> list[Evidence]:
    found, inputs, sample = [], None, None
    for recipe in recipes:
        if sample is None or recipe.inputs != inputs:
            inputs, sample = recipe.inputs, study.sample(recipe.inputs, target_labels=study.settings.rule == "auto")
        found.append(weigh(recipe, sample, study.settings.k, study.fit))
    return found


def _sample_labels(study: Study, recipe: Recipe) -> tuple[HeldOut, Array]:
    sample = study.sample(recipe.inputs)
    return held_out(sample), sample.labeled_labels
