"""The linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.support_vectors import couple_pairs, squared_distances
from tensorsmith.frontends.onnx import ml_nodes as ml
from tensorsmith.frontends.onnx.node import Node

# libsvm keeps the probability of a win this far from 0 and 1.
_LEAST_CHANCE = 1e-7


def _samples(node: Node, features: int) -> Any:
    x = ml.as_rows(node.input(0))
    message = "the model has {} features, and the input {}"
    node.sizing.require(x.shape[1] == features, message, features, x.shape[1])
    return ops.cast(x, "float32")


def _linear(node: Node, count: int, bias: str) -> Any:
    weights, offsets = (
        ml.matrix(node, "coefficients", count),
        ml.listed(node, bias, "f", count, 1, 0),
    )
    scores = _samples(node, weights.shape[1]) @ weights.T
    return scores + offsets if len(offsets) else scores


def _decided(node: Node, labels: NDArray[Any], scores: Value) -> tuple[Value, Value]:
    if len(labels) == 2 and scores.shape[1] == 1:
        shown = ml.both_sides(scores, int(ml.transform_name(node) == "NONE"))
        return ml.best_label(labels, ml.both_sides(scores)), ml.transformed(node, shown)
    if scores.shape[1] != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {scores.shape[1]} scores")
    return ml.best_label(labels, scores), ml.transformed(node, scores)


@ml.converts_ml("LinearRegressor")
def _linear_regressor(node: Node) -> Any:
    return ml.transformed(node, _linear(node, node.attribute("targets", 1), "intercepts"))


@ml.converts_ml("LinearClassifier")
def _linear_classifier(node: Node) -> Any:
    labels = ml.class_labels(node)
    count = len(ml.listed(node, "intercepts")) or len(labels)
    return _decided(node, labels, _linear(node, count, "intercepts"))


def _kernels(node: Node, count: int) -> Any:
    """How like each of the `count` support vectors each sample is."""
    vectors = ml.matrix(node, "support_vectors", count).T
    gamma, offset, degree = ml.listed(node, "kernel_params", "f", 3, 0).tolist() or [0, 0, 0]
    x = _samples(node, len(vectors))
    match ml.chosen(node, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "RBF":
            return ops.exp(squared_distances(x, vectors) * -gamma)
        case "POLY":
            return ops.power(x @ vectors * gamma + offset, degree)
        case "SIGMOID":
            return ops.tanh(x @ vectors * gamma + offset)
    return x @ vectors


@ml.converts_ml("SVMRegressor")
def _svm_regressor(node: Node) -> Any:
    if count := node.attribute("n_supports", 0):
        weights = ml.listed(node, "coefficients", "f", count)
        score = _kernels(node, count) @ weights[:, None] + ml.listed(node, "rho", "f", 1)
    else:
        score = _linear(node, 1, "rho")
    if node.flag("one_class"):
        return ops.where(ops.greater(score, 0), np.ones((), np.float32), -1)
    return ml.transformed(node, score)


@ml.converts_ml("SVMClassifier")
def _svm_classifier(node: Node) -> Any:
    """Each pair of classes has a score, which is a vote for the first if it is positive."""
    labels = ml.class_labels(node)
    counts = ml.listed(node, "vectors_per_class", np.int64, len(labels), 0)
    if not counts.any():
        return _decided(node, labels, _linear(node, len(labels), "rho"))
    # A vector has a coefficient for each class but its own.
    coefficients = ml.matrix(node, "coefficients", len(labels) - 1).T
    if counts.min() < 0 or sum(counts.tolist()) != len(coefficients):
        raise ModelError(f"vectors_per_class does not add up to the {len(coefficients)} vectors")
    first, second = np.triu_indices(len(labels), 1)
    own = np.arange(len(labels)).repeat(counts)[:, None]
    weights = coefficients[:, second - 1] * (own == first) + coefficients[:, first] * (
        own == second
    )
    scores = _kernels(node, len(own)) @ weights + ml.listed(node, "rho", "f", len(first))
    is_class = np.eye(len(labels), dtype=np.float32)
    wins = ops.cast(ops.greater(scores, 0), "float32")
    votes = wins @ (is_class[first] - is_class[second]) + is_class[second].sum(0)
    if len(ml.listed(node, "prob_a")):
        scores = _probabilities(node, scores, len(labels))
    elif len(labels) == 2:
        scores = ml.both_sides(scores)
    return ml.best_label(labels, votes), ml.transformed(node, scores)


def _probabilities(node: Node, scores: Value, count: int) -> Any:
    first, second = np.triu_indices(count, 1)
    slopes, offsets = (ml.listed(node, name, "f", len(first)) for name in ("prob_a", "prob_b"))
    chances = ops.clip(ops.sigmoid(-(scores * slopes + offsets)), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
    pairs = np.zeros((count, count), np.int64)
    pairs[first, second] = pairs[second, first] = range(len(first))
    above = np.triu(np.ones((count, count), np.float32), 1)
    return couple_pairs(ops.gather(chances, pairs, 1) * (above - above.T) + above.T)
