"""Whether the data sufficed to decide, from the same evidence as the error estimate."""

import numpy as np

from dshift.arrays import Array
from dshift.selection.target_error import TargetError
from dshift.selection.verdict import DISAGREEMENT, no_better_than_chance

WIDE_RANGE = 0.25  # of the error: past this, the held-out domains do not settle what to expect


def judge(
    informative: bool,
    error: TargetError,
    has_target: bool,
    adapted: bool,
    disagreement: float,
    truth: Array,
    mistakes: Array,
) -> tuple[str, str]:
    """The verdict and its reason. `truth` and `mistakes` are of the target's labelled rows."""
    checked, narrow = error.basis == "domains", error.high - error.low <= WIDE_RANGE
    if len(truth):
        if no_better_than_chance(mistakes, truth, informative):
            return "no-candidate-fits", "No candidate predicts the target's labels better than a guess."
        if len(truth) < 20 and not narrow:
            return "needs-labels", "The target's labels are too few to say how good the model is."
        return "decided-by-labels", "The model was corrected and checked on the target's labels."
    if not informative:
        return "no-candidate-fits", "No candidate predicts the source's labels better than a guess."
    if not has_target:
        if checked and narrow:
            return "decided-by-source", "The model does about as well on each held-out domain of the source."
        if checked:
            return "needs-unlabeled", "The model's error differs widely between the source's held-out domains."
        return "needs-unlabeled", "The source is one domain, so nothing shows how the model fares on another."
    if checked and not narrow:
        return "needs-labels", "The model's confidence was a poor guide on the source's held-out domains."
    if not checked and disagreement > DISAGREEMENT:
        return "needs-labels", "Candidates that fit all the data at hand disagree on the target."
    stand_ins = "the source's held-out domains" if checked else "made-up shifts like the target's"
    if adapted:
        return "decided-by-unlabeled", f"Adapting paid on {stand_ins}, so the model is adapted to the target."
    return "decided-by-source", f"No way of adapting paid on {stand_ins}, so the model is left as the source made it."


def excess_disagreement(on_target: Array, on_source: Array, chosen: int) -> Array:
    """How much more each candidate differs from φ̂ on the target than on held-out source rows, where it is noise."""
    return np.maximum((on_target != on_target[chosen]).mean(axis=1) - (on_source != on_source[chosen]).mean(axis=1), 0)
