"""Two pretrained text models as candidates: --candidates python:text_models:MODELS

dshift hands a map that has a `text_column` that column's strings, a batch at a time, on the workers.
"""

from dataclasses import dataclass
from functools import cache


@cache  # once in each worker process
def load(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu")


@dataclass(frozen=True)
class Sentences:
    model: str
    text_column: str = "text"

    def __call__(self, texts):
        return load(self.model).encode(texts, normalize_embeddings=True, show_progress_bar=False)


english = Sentences("sentence-transformers/all-MiniLM-L6-v2")
multilingual = Sentences("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
MODELS = [english, multilingual]
