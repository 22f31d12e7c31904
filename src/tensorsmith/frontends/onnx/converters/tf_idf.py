"""ONNX's text features, for tokens that are integers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ops.creation import full
from tensorsmith.compiler.ops.indexing import scatter_elements
from tensorsmith.compiler.ops.movement import broadcast_to
from tensorsmith.compiler.ops.text import count_ngrams
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts


def _ngrams(node: Node, columns: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """For each length that is asked for, its n-grams and their columns in the output."""
    pool = np.array(node.attribute("pool_int64s"), np.int64)
    wanted = range(node.attribute("min_gram_length"), node.attribute("max_gram_length") + 1)
    for n, (start, stop) in enumerate(pairwise([*node.attribute("ngram_counts"), len(pool)]), 1):
        count, rest = divmod(stop - start, n)
        if rest or not 0 <= start <= stop <= len(pool) or count > len(columns):
            raise ModelError(f"the pool does not hold whole {n}-grams, each with an index")
        if count and n in wanted:
            yield pool[start:stop].reshape(count, n), columns[:count]
        columns = columns[count:]


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node) -> Any:
    tokens, mode = node.input(0), node.attribute("mode")
    require_rank(tokens, "the input", 1, 2)
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"the mode must be TF, IDF or TFIDF, got {mode!r}")
    columns = np.array(node.attribute("ngram_indexes"), np.int64)
    result = node.graph.call(full, (*tokens.shape[:-1], int(columns.max(initial=-1)) + 1), 0)
    for ngrams, own in _ngrams(node, columns):
        counts = ops.cast(count_ngrams(tokens, ngrams, node.attribute("max_skip_count")), "float32")
        places = broadcast_to(node.graph.constant(own), counts.shape)
        result = scatter_elements(result, places, counts, axis=-1, reduction="add")
    result = ops.minimum(result, 1) if mode == "IDF" else result
    weights = node.attribute("weights", None)
    return result * np.array(weights, np.float32) if weights and mode != "TF" else result
