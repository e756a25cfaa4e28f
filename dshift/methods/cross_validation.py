"""Cross-validation: stratified k-fold, group k-fold over domains, and forward chaining over periods.

For each fold, a map is fitted on rows outside it and scores the rows inside it. The estimate speaks for a target that
differs from the source as a held-out fold differs from the rest. So a source with domains is split by domain, and one
with times is only ever scored forwards.

Beyond the usual schemes, a row's duplicates and the rest of its group never inform the fold that scores it. Every fold
is also judged at the class prior of the whole source, since folds of whole domains differ in theirs, and that must not
count against a candidate.
"""

from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, hash_integers, indices_by_key, log_softmax
from dshift.methods.metrics import brier_scores
from dshift.stored import stored

FOLDS = 3
LABEL_FOLDS = 5  # the number of folds of the target's labelled rows
NEVER = -1  # the fold of the rows that are only trained on, and are in no test set
MIN_HELD_OUT_ROWS = 30
MIN_THIN_FOLD_ROWS = 400  # `stratified_by_group` makes more than FOLDS parts only if each keeps this many distinct rows
MAX_THIN_PARTS = 3 * FOLDS  # the most parts that it makes
MAX_DOMAIN_SHARE = 0.95  # of the source. A larger domain is never held out, since too little would be left
MIN_EARLY_STOPPING_TABLE = 400  # rows
MIN_EARLY_STOPPING_CLASS = 10  # a class with fewer rows gives none to the early-stopping set
MAX_EARLY_STOPPING_SHARE = 1 / 8  # of the rows
MAX_EARLY_STOPPING_CELLS = 60_000  # rows times classes
MAX_COUNTED_CLASSES = 8  # the most classes that count towards those cells
MAX_PERIODS = 12
MIN_PERIOD_ROWS = 50
MISSING_PERIOD = -1
# The purposes of two seeded random streams. Results depend on these numbers.
_EARLY_STOPPING_STREAM = 7
_GROUP_FOLD_STREAM = 18


@stored("split")
@dataclass(frozen=True)
class Split:
    """An assignment of rows to the folds of a cross-validation.

    Attributes:
        kind: What is held out: "rows", "domains" or "periods".
        folds: Each row's fold, or NEVER.
        originals: For each row, the index of the first of its duplicates, or of its group.
        count: The number of folds.
        unscored: Flags for the rows that are in neither the training set nor the test set of their own fold.

    Example:
        >>> split = Split.by_period(np.array([0, 0, 1, 1, 2, 2]), originals=np.arange(6))
        >>> [(train.tolist(), test.tolist()) for train, test in split.pairs()]
        [([0, 1], [2, 3]), ([0, 1, 2, 3], [4, 5])]
    """

    kind: str
    folds: Array
    originals: Array
    count: int
    unscored: Array | None = None

    @classmethod
    def by_row(cls, labels: Array, originals: Array) -> "Split":
        """Split one domain by stratified k-fold. Duplicates go with their first occurrence."""
        firsts, first_index = np.unique(originals, return_inverse=True)
        folds = _stratified_folds(labels[firsts], FOLDS)
        return cls("rows", folds[first_index], originals, min(FOLDS, len(firsts)))

    @classmethod
    def stratified_by_group(cls, groups: Array, originals: Array) -> "Split":
        """Split by k-fold that is stratified by group, for a target whose rows are of the source's own groups.

        A target row will find all of its group in the source, so a test row should find most of its group in training.
        This variant is dshift's own: the rows are dealt into FOLDS to MAX_THIN_PARTS parts, more for a larger table,
        and only the first FOLDS parts are test sets. Duplicates go with their first occurrence.
        """
        firsts, first_index = np.unique(originals, return_inverse=True)
        parts = int(np.clip(len(firsts) // MIN_THIN_FOLD_ROWS, FOLDS, MAX_THIN_PARTS))
        folds = _stratified_folds(groups[firsts], parts)
        return cls("rows", np.where(folds < FOLDS, folds, NEVER)[first_index], originals, FOLDS)

    @classmethod
    def by_domain(cls, domains: Array, originals: Array) -> "Split":
        """Split by group k-fold over whole domains, which are dealt to the folds in turn from the largest down.

        A domain with more than MAX_DOMAIN_SHARE of the rows is only trained on.
        """
        sizes = np.bincount(domains)
        order = np.argsort(-sizes, kind="stable")
        order = order[(sizes[order] > 0) & (sizes[order] <= MAX_DOMAIN_SHARE * len(domains))]
        folds = np.full(len(sizes), NEVER)
        folds[order] = np.arange(len(order)) % FOLDS
        return cls("domains", folds[domains], originals, min(FOLDS, len(order)))

    @classmethod
    def by_period(cls, periods: Array, originals: Array) -> "Split":
        """Split by forward chaining (time-series cross-validation with an expanding window).

        The periods form up to FOLDS + 1 consecutive blocks, and each block but the first is a test set. Rows with a
        missing period join the first block, which is only trained on.
        """
        period_count = periods.max() + 1
        runs = min(FOLDS + 1, period_count)
        folds = np.maximum(periods, 0) * runs // period_count - 1
        return cls("periods", folds, originals, int(runs) - 1)

    def with_group_constraint(self, originals: Array) -> "Split":
        """Add the constraint of group k-fold to a split by domain or period: no group is both trained and tested on.

        A group that spans several folds is tested only in the fold of one of its rows, which is drawn at random. That
        rule is dshift's own, and leaves each fold most of the groups to train on.
        """
        order = np.argsort(hash_integers(np.arange(len(originals)), 0, _GROUP_FOLD_STREAM))
        order = order[self.folds[order] != NEVER]
        fold_of_group = np.full(len(originals), NEVER)
        fold_of_group[originals[order]] = self.folds[order]
        return replace(self, originals=originals, unscored=fold_of_group[originals] != self.folds)

    def test_indices(self, fold: int) -> Array:
        """Return the test indices of one cross-validation fold: its rows, less those flagged as `unscored`."""
        is_test = self.folds == fold
        if self.unscored is not None:
            is_test &= ~self.unscored
        return np.flatnonzero(is_test)

    def train_indices(self, fold: int) -> Array:
        """Return the training indices of one cross-validation fold.

        They are the rows that `may_train` allows, less any that is a duplicate of a test row or shares its group.
        """
        group_has_test_row = np.zeros(len(self.folds), bool)
        group_has_test_row[self.originals[self.test_indices(fold)]] = True
        return np.flatnonzero(self.may_train(self.folds, fold) & ~group_has_test_row[self.originals])

    def may_train(self, folds: Array, fold: int) -> Array:
        """Flag which of these `folds` may be in the training set when cross-validation tests on `fold`.

        Under forward chaining those are the earlier folds, and otherwise all the others. NEVER is always allowed.
        """
        return folds < fold if self.kind == "periods" else folds != fold

    def pairs(self) -> list[tuple[Array, Array]]:
        """Return the training indices and the test indices of each cross-validation fold."""
        return [(self.train_indices(fold), self.test_indices(fold)) for fold in range(self.count)]

    def variance_inflation(self, scored: Array) -> float:
        """Return the factor by which dependent folds raise the variance of a cross-validated score of random labels.

        The covariance of such labels with a linear learner's predictions is a sum over the pairs of a test row and a
        training row. Where each of two rows trains the model that scores the other, their term occurs twice, and a
        standard error that takes the rows as independent misses that. So the factor is one plus the share of such
        pairs: 2 for k-fold, and 1 for forward chaining. For other learners it is an approximation.

        Args:
            scored: The indices of the test rows that the score is taken over.

        Example:
            >>> rows = np.arange(6)
            >>> Split.by_row(rows % 2, rows).variance_inflation(rows)
            2.0
            >>> Split.by_period(rows // 2, rows).variance_inflation(rows[2:])
            1.0
        """
        training_sets = [self.train_indices(fold) for fold in range(self.count)]
        test_sets = [scored[self.folds[scored] == fold] for fold in range(self.count)]
        overlaps = np.array([[np.isin(test, train).sum() for train in training_sets] for test in test_sets])
        mutual_pairs = np.sum(overlaps * overlaps.T)
        all_pairs = sum(len(test) * len(train) for test, train in zip(test_sets, training_sets, strict=True))
        return 1 + float(mutual_pairs / max(all_pairs, 1))

    def can_validate(self, labels: Array) -> bool:
        """Return whether this split is usable for cross-validation, by dshift's own check of class coverage.

        A test row counts if its class occurs in its fold's training set. Every fold needs such a row, and in all they
        must be at least MIN_HELD_OUT_ROWS and over half of the test rows. That fails where the domains are few, or
        nearly one class each.
        """
        has_trained_class = [np.isin(labels[test], labels[train]) for train, test in self.pairs()]
        if not has_trained_class or not all(flags.any() for flags in has_trained_class):
            return False
        flags = np.concatenate(has_trained_class)
        return bool(flags.sum() >= MIN_HELD_OUT_ROWS and flags.mean() > 0.5)


@stored("held-out-rows")
@dataclass(frozen=True)
class HeldOutRows:
    """The test rows of all the folds, in a random order, so that any prefix of them is a random sample.

    Attributes:
        rows: Their indices in the source's sample.
        labels: Their class indices.
        weights: Their weights.
        folds: The fold of each.
        domains: The held-out domain of each.
        fold_log_priors: The log class prior of each fold's training rows, of shape (folds, classes).
        log_prior: The log class prior of the whole source.
    """

    rows: Array
    labels: Array
    weights: Array
    folds: Array
    domains: Array
    fold_log_priors: Array
    log_prior: Array

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Array | slice) -> "HeldOutRows":
        """Return a subset of the cross-validation's test rows."""
        by_row = ("rows", "labels", "weights", "folds", "domains")
        return replace(self, **{name: getattr(self, name)[rows] for name in by_row})

    @property
    def train_log_prior(self) -> Array:
        """For each cross-validation test row, the log class prior of its fold's training set: (rows, classes)."""
        return self.fold_log_priors[self.folds]

    def brier_scores(self, ratios: Array) -> Array:
        """Return each row's out-of-fold Brier score, from log likelihood ratios and the whole source's class prior."""
        return brier_scores(np.exp(log_softmax(ratios + self.log_prior)), self.labels)

    @property
    def guessing_loss(self) -> float:
        """The Brier score of always predicting the class prior, which is the reference of the Brier skill score."""
        no_evidence = np.zeros((len(self), 1), np.float32)
        return float(np.average(self.brier_scores(no_evidence), weights=self.weights)) + 1e-9


def _stratified_folds(strata: Array, count: int) -> Array:
    """Return each row's fold under stratified k-fold: the rows of each stratum are dealt to the folds in turn."""
    folds = np.empty(len(strata), np.int64)
    folds[np.argsort(strata, kind="stable")] = np.arange(len(strata)) % count
    return folds


def label_folds(labels: Array, groups: Array | None = None) -> Array:
    """Return each labelled target row's fold under stratified group k-fold, with LABEL_FOLDS folds.

    A group is stratified by the label of its first row. Without `groups`, this is plain stratified k-fold.

    Example:
        >>> label_folds(np.array([0, 0, 1, 1, 1]), groups=np.array([7, 7, 8, 9, 9])).tolist()
        [0, 0, 1, 2, 2]
    """
    if groups is None:
        groups = np.arange(len(labels))
    _, firsts, group_index = np.unique(groups, return_index=True, return_inverse=True)
    return _stratified_folds(labels[firsts], LABEL_FOLDS)[group_index]


def early_stopping_rows(originals: Array, labels: Array, seed: int) -> Array:
    """Flag a random validation set for early stopping, which the learner must not train on.

    Each row is drawn together with its duplicates, with a probability of MAX_EARLY_STOPPING_SHARE, or less where the
    set would exceed MAX_EARLY_STOPPING_CELLS. A table of under MIN_EARLY_STOPPING_TABLE rows gives no rows, and neither
    does a class of under MIN_EARLY_STOPPING_CLASS.
    """
    if len(labels) < MIN_EARLY_STOPPING_TABLE:
        return np.zeros(len(labels), bool)
    counted_classes = min(labels.max() + 1, MAX_COUNTED_CLASSES)
    share = min(MAX_EARLY_STOPPING_SHARE, MAX_EARLY_STOPPING_CELLS / len(labels) / counted_classes)
    is_drawn = hash_integers(originals, seed, _EARLY_STOPPING_STREAM) < share * 2.0**64  # hashes have 64 bits
    return is_drawn & (np.bincount(labels)[labels] >= MIN_EARLY_STOPPING_CLASS)


def period_starts(times: Array) -> Array:
    """Return the first time of each period for forward chaining, by quantile (equal-frequency) binning.

    There is one bin for every MIN_PERIOD_ROWS known times, but at least two and at most MAX_PERIODS. Bins that start at
    the same time are merged. If there are no more distinct times than bins, each is a period.

    Example:
        >>> period_starts(np.arange(200.0)).tolist()
        [0.0, 50.0, 100.0, 150.0]
    """
    known = np.sort(times[~np.isnan(times)])
    distinct = np.unique(known)
    count = int(np.clip(len(known) // MIN_PERIOD_ROWS, 2, MAX_PERIODS))
    if len(distinct) <= count:
        return distinct
    return np.unique(known[np.arange(count) * len(known) // count])


def assign_periods(times: Array, starts: Array) -> Array:
    """Bin times into the periods of a forward-chaining split, numbered from zero.

    A time before the first start is in period zero, and a missing time gets MISSING_PERIOD.
    """
    periods = np.maximum(np.searchsorted(starts, times, "right") - 1, 0)
    return np.where(np.isnan(times), MISSING_PERIOD, periods)


def missing_class_share(labels: Array, domains: Array) -> float:
    """Return the prior mass of the classes that a row's domain lacks, averaged over the rows.

    This is dshift's own check of class coverage before group k-fold. It is zero if every domain has every class. Where
    it is high, holding out a domain comes close to holding out its classes.

    Example:
        >>> missing_class_share(np.array([0, 0, 1, 1]), domains=np.array([0, 0, 1, 1]))
        0.5
    """
    prior = np.bincount(labels) / len(labels)
    present_mass = sum(len(rows) * prior[np.unique(labels[rows])].sum() for rows in indices_by_key(domains))
    return float(1 - present_mass / len(labels))
