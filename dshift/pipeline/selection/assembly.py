"""Putting the classifier together from the stacked members."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dshift.adaptation.classifier import Classifier
from dshift.adaptation.ensemble import Ensemble
from dshift.adaptation.trials import DomainValidation, Trial
from dshift.candidates.heads import LogisticHead
from dshift.data.features.schema import Schema
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.methods.stacking import small_source_factor
from dshift.pipeline.selection.evaluation import Embedding, Evaluation, Evaluator, source_index
from dshift.pipeline.selection.final_votes import FinalVote
from dshift.pipeline.selection.fits import WHOLE_SOURCE, Fit, MapKey, Refined, final_maps
from dshift.pipeline.selection.folds import Folds
from dshift.pipeline.selection.geometry import TargetLayout
from dshift.pipeline.selection.sample import SampledRows, SplitSample
from dshift.pipeline.selection.search import Choice
from dshift.pipeline.selection.stacking import Stack
from dshift.policy import Policy
from dshift.runtime.tasks import TaskOutput, cached_on_worker, load_inputs


def member_fits(choice: Choice, stack: Stack, variants: int) -> dict[MapKey, Fit]:
    """Return handles on the members' maps of the whole sample, in each variant."""
    return {
        MapKey(index, WHOLE_SOURCE, aligned=bool(variant)): choice.finalists[index].whole[variant]
        for variant in range(variants)
        for index in stack.members
    }


@dataclass(frozen=True)
class ClassifierParts:
    """Handles on the outputs that the classifier is made of.

    Attributes:
        members: The members' maps of the sample.
        refined: What they learned from the source's later parts.
        votes: The indexes of those that vote with the whole source.
        trials: How each strategy did on the held-out domains.
        stack: The members' weights and calibration.
        layout: What adapting needs.
    """

    members: Mapping[MapKey, Fit]
    refined: Sequence[TaskOutput[Refined]]
    votes: Mapping[MapKey, TaskOutput[FinalVote]]
    trials: Sequence[TaskOutput[list[Trial]]]
    stack: TaskOutput[Stack]
    layout: TaskOutput[TargetLayout]


@dataclass(frozen=True)
class Assembled:
    """A handle on the classifier, as yet with no adapter.

    Attributes:
        classifier: The output of `assemble`.
        folder: The model's folder, which has any source rows that it votes with.
        index_memory: The bytes that the indexes of those may take.
    """

    classifier: TaskOutput[Classifier]
    folder: Location
    index_memory: int

    def open(self) -> Classifier:
        """Return the classifier, ready to predict. A worker keeps it from one task to the next."""

        def load() -> Classifier:
            return models.open_indexes(
                self.classifier.load(), models.model_file_reader(self.folder), lambda: self.index_memory
            )

        return cached_on_worker("bulk", self.classifier.key, load)


def submit_classifier(
    evaluator: Evaluator, choice: Choice, parts: ClassifierParts, adapting: str, folder: Location
) -> Assembled:
    """Submit the task that assembles the classifier. `adapting` is the option `adapt`, and `folder` is the model's."""
    best = choice.finalists[choice.ranking.best]
    guessing_loss = evaluator.folds.held.guessing_loss
    skills = {index: 1 - choice.ranking.evidence[index].source_loss / guessing_loss for index in choice.finalists}
    linear = [
        index for index, finalist in choice.finalists.items() if isinstance(finalist.candidate.head, LogisticHead)
    ]
    assembling = partial(
        assemble,
        evaluator.trainer.sample,
        parts,
        best.embedding,
        best.evaluation,
        first_part_rows=evaluator.trainer.budget.part_rows,
        source_rows=evaluator.trainer.budget.rows,
        linear_skill=max([0.0, *(skills[index] for index in linear)]),
        best_skill=max(skills.values()),
        adapting=adapting,
        policy=evaluator.policy,
    )
    classifier = evaluator.executor.submit_one("Forming the committee", assembling, evaluator.work / "classifier")
    return Assembled(classifier, folder, evaluator.indexer.memory)


def assemble(
    sample: SplitSample,
    parts: ClassifierParts,
    best_embedding: Embedding,
    best_evaluation: TaskOutput[Evaluation],
    *,
    first_part_rows: int,
    source_rows: int,
    linear_skill: float,
    best_skill: float,
    adapting: str,
    policy: Policy,
) -> Classifier:
    """Put the classifier together, as yet with no adapter. This is a task.

    Args:
        sample: The sampled rows and their folds.
        parts: Its parts.
        best_embedding: φ̂'s embedding, which becomes the model's index of the source.
        best_evaluation: φ̂'s margins, which give that index its radii.
        first_part_rows: The rows that the members were first fitted on.
        source_rows: The rows that they learned from in all.
        linear_skill: The best Brier skill of a linear candidate, by which a refit is weighted.
        best_skill: The best of any finalist.
        adapting: The option `adapt`.
        policy: The tuned constants.
    """
    stack = parts.stack.load()
    layout = parts.layout.load()
    maps = final_maps(parts.members, parts.refined, first_part_rows)
    for key, final in parts.votes.items():
        maps[key] = replace(maps[key], head=final.load().vote)

    ensembles = {}
    for aligned in {key.aligned for key in maps}:
        variant = stack.variants[aligned]
        own_maps = tuple(fitted for key, fitted in maps.items() if key.aligned == aligned)
        ensembles[aligned] = Ensemble(
            own_maps, variant.weights, sample.log_prior(), platt_scaling=variant.platt_scaling
        )

    refitter = layout.refitter
    if refitter:
        refitter = refitter.weighted(linear_skill, best_skill, small_source_factor(source_rows, policy.ensemble))
    return Classifier(
        ensemble=ensembles[False],
        aligned_ensemble=ensembles.get(True),
        geometry=layout.geometry,
        space=layout.space,
        validation=domain_validation(load_inputs(parts.trials), sample.folds()),
        source_performance=stack.performance,
        domains=layout.routing,
        strategies=layout.strategies,
        refitter=refitter if refitter and refitter.weight > policy.adaptation.min_refit_weight else None,
        index=source_index(sample, best_embedding, best_evaluation),
        sample=layout.source_sample,
        adapting=adapting,
        calibration=stack.calibration,
    )


def domain_validation(trials: Iterable[list[Trial]], folds: Folds) -> DomainValidation:
    """Join the trials of several tasks."""
    return DomainValidation(tuple(trial for of_task in trials for trial in of_task), folds.has_domains)


def schema_read_by(model: Classifier, sample: SampledRows) -> Schema:
    """Return the features of a sample that a classifier reads, with those of any monitored model."""
    read = set(model.geometry.inputs).union(*(member.inputs for member in model.ensemble.maps))
    read.update(sample.monitored.columns if sample.monitored else ())
    return sample.schema.subset([feature.name for feature in sample.schema.features if feature.name in read])
