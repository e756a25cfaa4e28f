"""Text maps that the tests name as `python:` candidates."""

import zlib
from collections import Counter

import numpy as np

ENCODED = Counter()


def bag_of_words(texts):
    ENCODED.update(texts)
    vectors = np.zeros((len(texts), 64))
    for row, text in enumerate(texts):
        for word in text.split():
            vectors[row, zlib.crc32(word.encode()) % 64] += 1
    return vectors


bag_of_words.text_column = "text"
