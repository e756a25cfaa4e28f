"""Whether a text is made of the source's words. Gibberish, markup and other languages are not."""

import numpy as np

from dshift.arrays import Array
from dshift.kinds.text.ngrams import WORD, plain_text, word_hashes

JUDGED_CHARACTERS = 400


def _words(texts: Array) -> tuple[Array, Array]:
    """Each word's hash, and the text that it is from. A number is no word."""
    words = [[word for word in WORD.findall(plain_text(text[:JUDGED_CHARACTERS])) if word.isalpha()] for text in texts]
    owners = np.repeat(np.arange(len(texts)), list(map(len, words)))
    return word_hashes([word for of_text in words for word in of_text]).astype(np.uint32), owners


def _shares(known: Array, owners: Array, texts: int) -> Array:
    return np.bincount(owners, known, texts) / np.maximum(np.bincount(owners, minlength=texts), 1)


def usual_words(texts: Array) -> tuple[Array, float]:
    """The hashes of the source's words, and the share of a text's words below which it is unfamiliar. Hardly any text
    of the source has so few that another text has too, and a usual one has half as many again."""
    texts = np.array([text for text in dict.fromkeys(texts) if text], object)
    hashes, owners = _words(texts)
    pairs = np.unique(hashes.astype(np.uint64) << np.uint64(32) | owners.astype(np.uint64))
    words, holders = np.unique((pairs >> np.uint64(32)).astype(np.uint32), return_counts=True)
    if not len(words):
        return words, 0.0
    shares = _shares(holders[np.searchsorted(words, hashes)] > 1, owners, len(texts))
    return words, float(min(np.quantile(shares, 0.01), np.median(shares) / 1.5))


def is_unfamiliar(texts: Array, words: Array, least: float) -> Array:
    hashes, owners = _words(texts)
    return (_shares(np.isin(hashes, words), owners, len(texts)) < least) & (texts != "")
