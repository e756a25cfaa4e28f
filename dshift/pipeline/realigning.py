"""`realign`: a model whose adapters are fitted afresh to a sample of a batch."""

from dataclasses import replace
from functools import partial

import numpy as np

from dshift.adapting.batches import outlook_of, realigned
from dshift.adapting.classifier import NO_DOMAIN
from dshift.adapting.fitting import Labeled
from dshift.arrays import Array
from dshift.deciding.basis import Basis, inflation_of
from dshift.errors import InputError
from dshift.io.storage.model_file import FittedModel
from dshift.pipeline.batch_sample import BatchSample
from dshift.pipeline.column_checks import column_findings
from dshift.pipeline.usual import LEAST_ROWS, usual_of


def refuse_to_realign(model: FittedModel) -> None:
    if not model.classifier.can_adapt:
        raise InputError(
            "This model is a plain k-NN vote, which is never adapted: it is from a named rule, a fixed --k or an "
            "earlier release. Leave out --realign, or select again."
        )


def realign(model: FittedModel, sample: BatchSample, rows: int) -> FittedModel:
    """A batch that is too small to judge leaves the model as it is. A broken one never becomes the usual."""
    if rows < LEAST_ROWS:
        return model
    block, schema = sample.block, model.schema

    def labeled_for(key: int, of_domain: Array) -> Labeled | None:
        """The labels of this domain, or of a target that was one domain."""
        lesson = model.lessons.get(key, model.lessons.get(NO_DOMAIN))
        if lesson is None and key == NO_DOMAIN and len(model.classifier.adapters) == 1:
            lesson = next(iter(model.lessons.values()), None)
        if lesson is None:
            return None
        return partial(
            schema.take, lesson.moved_to(block.numbers[of_domain], schema.measured), lesson.texts
        ), lesson.labels

    rows_for = partial(schema.take, block.numbers, block.texts)
    classifier = realigned(model.classifier, rows_for, block.domains, rows, labeled_for)
    outlook = outlook_of(classifier, rows_for, block.domains, rows, unchanged=bool(model.lessons))
    basis = Basis(outlook.proba.astype(np.float32), inflation_of(outlook.error, outlook.proba))
    if model.basis:
        basis = replace(basis, rule=model.basis.rule, share_spread=model.basis.share_spread)
    changed = replace(model, classifier=classifier, basis=basis)
    findings = column_findings(schema, model.reference, block, sample.domain_names, vouched=True)
    if any(finding.status == "broken" for finding in findings):
        return changed
    usual = usual_of(schema.only(model.reference.names), block, lambda _: rows_for)
    return replace(changed, reference=replace(model.reference, target=usual))
