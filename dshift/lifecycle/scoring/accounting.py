"""What became of a night's labels. Each is scored, or waits for its batch, or is set aside for one reason."""

import re
from collections import Counter
from enum import StrEnum

from dshift.data.tables.normalization import canonical_value

# Labels that say only that the true one is not known yet. One that a model has as a class is a class.
PLACEHOLDER = re.compile(
    r"-+|\?+|-(1|9+)|n/?a|nan|none|null|missing|unk|unset|tb[adc]|to ?do|placeholder|review"
    r"|(.* )?(pending|awaiting|unknown|un(resolved|decided|determined|classified|labell?ed))( .*)?"
    r"|(in|under|needs|for|to|manual) (review|progress|investigation)|not (yet )?(known|labell?ed|available|set)"
)


class LabelState(StrEnum):
    """What became of a label. All but the first two are reasons for setting it aside."""

    SCORED = "scored"
    WAITING = "waiting"
    MISSING = "missing"
    REPEATED = "repeated"
    PLACEHOLDER = "placeholder"
    REPEATED_KEY = "repeated_key"
    AMBIGUOUS = "ambiguous"
    LEARNED = "learned"
    TOO_LATE = "too_late"
    EXPIRED = "expired"


IN_WORDS = {
    LabelState.MISSING: "have no key, label or date",
    LabelState.REPEATED: "are followed by another label for their key",
    LabelState.PLACEHOLDER: "are placeholders",
    LabelState.REPEATED_KEY: "have a key that several rows of their batch share",
    LabelState.AMBIGUOUS: "have a key that is in several batches",
    LabelState.LEARNED: "are of rows that the model had learned before it predicted them",
    LabelState.TOO_LATE: "are of batches older than score.days",
    LabelState.EXPIRED: "have waited score.days for a batch",
}
# These are usual every night, in a table that grows or is filled in.
ROUTINE = (LabelState.SCORED, LabelState.MISSING, LabelState.REPEATED, LabelState.TOO_LATE)
LabelCounts = Counter[LabelState]


def is_placeholder(label: object) -> bool:
    """Return whether a label is a common way of saying that the true one is not known.

    Example:
        >>> [is_placeholder(label) for label in ("Under_Review", -1.0, "pending-payment", "product review", 1)]
        [True, True, True, False, False]
    """
    words = re.sub(r"(?<=\w)[_-](?=\w)", " ", canonical_value(label))
    return bool(PLACEHOLDER.fullmatch(words))


def counts_in_words(counts: LabelCounts) -> str:
    """Return one sentence that accounts for every label.

    Example:
        >>> counts_in_words(Counter({LabelState.SCORED: 50, LabelState.WAITING: 400, LabelState.MISSING: 2}))
        'Labels: 50 scored, 400 waiting for their batch, 2 set aside (2 have no key, label or date).'
    """
    reasons = [f"{counts[state]:,} {words}" for state, words in IN_WORDS.items() if counts[state]]
    set_aside = sum(counts[state] for state in IN_WORDS)
    why = f" ({'; '.join(reasons)})" if reasons else ""
    return (
        f"Labels: {counts[LabelState.SCORED]:,} scored, {counts[LabelState.WAITING]:,} waiting for their batch, "
        f"{set_aside:,} set aside{why}."
    )
