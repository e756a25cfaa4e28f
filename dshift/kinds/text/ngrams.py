"""Hashed n-grams of words and of characters, in any script, and logistic regression on them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dshift.arrays import Array, log_softmax, scramble, spans
from dshift.maps.encoders import Fill
from dshift.maps.feature_map import FeatureMap, Scale
from dshift.maps.recipe import Recipe, Sample, usable_spread
from dshift.stored import stored

BUCKETS = 2**20  # for the words, and as many for the characters
LETTERS = (3, 4, 5)  # in a character n-gram
READ_CHARACTERS = 5000  # of each text
MOST_WEIGHTS = 2**22  # n-grams times classes
PENALTY = 0.1
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
)
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def _code_points(texts: Sequence[str]) -> tuple[Array, Array]:
    """Of all the texts end to end, with the text that each is from."""
    points = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), "<u4").astype(np.uint64)
    return points, np.repeat(np.arange(len(texts)), [len(text) for text in texts])


def _runs(items: Array, owners: Array, lengths: Sequence[int]) -> tuple[Array, Array]:
    """The bucket and the owner of each run of items that has one of these lengths, and lies within one text."""
    hashes, buckets, rows = np.zeros(len(items), np.uint64), [], []
    for length in range(1, max(lengths) + 1):
        last = items[length - 1 :]
        hashes = (hashes[: len(last)] + last + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        if length in lengths:
            whole = owners[: len(last)] == owners[length - 1 :]
            buckets.append((hashes[whole] >> np.uint64(44)).astype(np.int32))
            rows.append(owners[: len(last)][whole])
    return np.concatenate(buckets), np.concatenate(rows)


def word_hashes(words: Sequence[str]) -> Array:
    points, owners = _code_points(words)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    places = (np.arange(len(points)) - starts[owners]).astype(np.uint64)
    return np.add.reduceat(scramble(points + (places << np.uint64(21)), 0, 0), starts)


def plain_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def counted(texts: Array) -> Any:
    """A CSR matrix of 1 + log(count) for each bucket."""
    from scipy import sparse

    plain = [plain_text(text[:READ_CHARACTERS]) for text in texts]
    words = [WORD.findall(text) for text in plain]
    owners = np.repeat(np.arange(len(texts)), list(map(len, words)))
    of_words, word_rows = _runs(word_hashes([word for of_text in words for word in of_text]), owners, (1, 2))
    of_letters, letter_rows = _runs(*_code_points([f" {text} " for text in plain]), LETTERS)
    rows, columns = np.concatenate([word_rows, letter_rows]), np.concatenate([of_words, of_letters + BUCKETS])
    counts = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(len(texts), 2 * BUCKETS))
    counts.data = 1 + np.log(counts.data)
    return counts


@stored("vocabulary")
@dataclass(frozen=True)
class Vocabulary:
    buckets: Array  # ascending
    rarities: Array  # the inverse document frequencies

    @classmethod
    def of(cls, counts: Any, most: int) -> "Vocabulary":
        """The commonest n-grams, of those that are in more than one text."""
        texts = np.bincount(counts.indices, minlength=2 * BUCKETS)
        shared = np.flatnonzero(texts > 1)
        buckets = np.sort(shared[np.argsort(-texts[shared], kind="stable")[:most]]).astype(np.int32)
        return cls(buckets, (1 + np.log((1 + counts.shape[0]) / (1 + texts[buckets]))).astype(np.float32))

    def weighted(self, counts: Any) -> Any:
        """TF-IDF, in which a text's words have length one, and so have its characters."""
        vectors = counts[:, self.buckets]
        vectors.data *= self.rarities[vectors.indices]
        rows = np.repeat(np.arange(vectors.shape[0]), np.diff(vectors.indptr))
        halves = 2 * rows + (self.buckets[vectors.indices] >= BUCKETS)
        vectors.data /= np.sqrt(np.bincount(halves, vectors.data**2))[halves].astype(np.float32)
        return vectors


def in_pieces(texts: Array) -> Any:
    from scipy import sparse

    return sparse.vstack([counted(texts[low:high]) for low, high in spans(max(len(texts), 1), 1024)], "csr")


@stored("ngram-scores")
@dataclass(frozen=True)
class NgramScores:
    """Class scores, from rows that hold a text and then any ordinary columns."""

    vocabulary: Vocabulary
    fill: Fill
    scale: Scale
    matrix: Array  # for the n-grams, the ordinary columns, and a constant

    def design(self, counts: Any, rows: Array) -> Any:
        from scipy import sparse

        ordinary = np.arcsinh(self.scale(self.fill(rows[:, 1:].astype(float))))
        dense = np.column_stack([ordinary, np.full(len(rows), 3)])  # so large a constant is hardly penalised
        return sparse.hstack([self.vocabulary.weighted(counts), sparse.csr_array(dense.astype(np.float32))], "csr")

    def __call__(self, rows: Array) -> Array:
        pieces = (rows[low:high] for low, high in spans(max(len(rows), 1), 1024))
        scores = np.concatenate([self.design(counted(piece[:, 0]), piece) @ self.matrix for piece in pieces])
        return scores - scores.mean(axis=1, keepdims=True)


@dataclass(frozen=True)
class Ngrams(Recipe):
    fill: Fill  # of the ordinary columns

    supervised: ClassVar[bool] = True

    def dimensions(self, width: int, classes: int) -> int:
        return classes

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        counts = in_pieces(sample.source[:, 0])
        vocabulary = Vocabulary.of(counts, min(MOST_WEIGHTS // sample.classes, 200_000))
        scale = Scale(sample.mean, 2 * usable_spread(sample.deviation))
        design = NgramScores(vocabulary, self.fill, scale, np.zeros(0)).design(counts, sample.source)
        weights = np.ones(len(sample.labels)) if sample.weights is None else sample.weights / sample.weights.mean()
        chain = (NgramScores(vocabulary, self.fill, scale, _logistic(design, sample.labels, weights, sample.classes)),)
        return FeatureMap(self.inputs, chain, chain)


def _logistic(design: Any, labels: Array, weights: Array, classes: int) -> Array:
    from scipy.optimize import minimize

    truth, transposed = (np.arange(len(labels)), labels), design.T.tocsr()

    def objective(flat: Array) -> tuple[float, Array]:
        matrix = flat.reshape(-1, classes).astype(np.float32)
        logs = log_softmax(design @ matrix)
        slopes = np.exp(logs, order="C")
        slopes[truth] -= 1
        slope = transposed @ (slopes * weights[:, None].astype(np.float32)) + PENALTY * matrix
        return PENALTY / 2 * flat @ flat - weights @ logs[truth], slope.ravel().astype(np.float64)

    options = {"maxiter": 40, "ftol": 1e-4, "maxcor": 5}
    best = minimize(objective, np.zeros(design.shape[1] * classes), jac=True, method="L-BFGS-B", options=options)
    return best.x.reshape(-1, classes).astype(np.float32)
