"""Sentence embeddings from a small ONNX model. This module needs the `semantic` extra."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hermes_tasks.catalog.search.words import UNSPACED_RUN
from hermes_tasks.common.text import replace_surrogates

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 128
CACHED_TEXTS = 16_384
MIN_LETTERS_PER_TOKEN = 3
_CHINESE_SAMPLE = "搜索网页并查询数据"

Vectors = NDArray[np.float32]


class Embedder:
    """A thread-safe embedding model.

    `model` is a folder or a Hugging Face name. The model must be one that uses mean pooling.
    """

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self._tokenizer = _load_tokenizer(_find_model_file(model, "tokenizer.json"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        weights = _find_model_file(model, "onnx/model.onnx", "model.onnx")
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [it.name for it in self._session.get_inputs()]
        decoded = self._tokenizer.decode(self._tokenizer.encode(_CHINESE_SAMPLE).ids)
        self._reads_chinese = decoded.replace(" ", "") == _CHINESE_SAMPLE
        self._cached_vector = lru_cache(CACHED_TEXTS)(self._vector)
        self._width = len(self._vector("a model that cannot run fails here"))

    def vectors(self, texts: Sequence[str]) -> Vectors:
        """Return a matrix with one unit vector for each text."""
        # On one thread a batch is no faster, and its padding costs time and memory.
        rows = [self._cached_vector(text) for text in texts]
        return np.array(rows, dtype=np.float32).reshape(len(texts), self._width)

    def similarities(self, query: str, groups: Sequence[Vectors]) -> list[list[float]]:
        """Return the query's cosine similarity to each vector in each group."""
        vector = self._vector(query)
        # The `@` operator would start BLAS's thread pool.
        return [np.einsum("ij,j->i", group, vector).tolist() for group in groups]

    def familiarity(self, query: str) -> float:
        """Return the fraction of the query's letters that are in words which the model knows."""
        runs = UNSPACED_RUN.findall(query)
        words = re.findall(r"[^\W\d_]{2,}", UNSPACED_RUN.sub(" ", query))
        known = sum(len(word) for word in words if self._knows(word))
        known += sum(map(len, runs)) if self._reads_chinese else 0
        return known / max(1, sum(map(len, words + runs)))

    def _knows(self, word: str) -> bool:
        ids = self._tokenizer.encode(word, add_special_tokens=False).ids
        is_whole = len(ids) == 1 or len(word) >= MIN_LETTERS_PER_TOKEN * len(ids)
        return is_whole and bool(self._tokenizer.decode(ids))  # the unknown token decodes to nothing

    def _vector(self, text: str) -> Vectors:
        # Otherwise all texts in such scripts would become unknown tokens, and look alike.
        if not self._reads_chinese:
            text = UNSPACED_RUN.sub(" ", text)
        encoding = self._tokenizer.encode(replace_surrogates(text))
        given = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        inputs = {name: np.array([given[name]], dtype=np.int64) for name in self._inputs}
        mean = np.atleast_2d(self._session.run(None, inputs)[0][0]).mean(axis=0)
        return np.asarray(mean / (np.linalg.norm(mean) or 1), dtype=np.float32)


def _load_tokenizer(path: str) -> Any:
    """Load a tokenizer in a way that also suits `tokenizers` before 1.0, whose API differs."""
    truncation = {"max_length": MAX_TOKENS, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    settings = json.loads(Path(path).read_bytes()) | {"padding": None, "truncation": truncation}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _find_model_file(model: str, *names: str) -> str:
    """Return the path of the first of `names` that the model has, downloading it if necessary."""
    folder = Path(model).expanduser()
    cause = None
    for name in names:
        if (folder / name).is_file():
            return str(folder / name)
        if not folder.is_dir() and not folder.is_absolute():
            try:
                return hf_hub_download(model, name)
            except EntryNotFoundError as error:
                cause = error
    raise FileNotFoundError(f"Could not get {' or '.join(names)} of the model {model}.") from cause
