"""The forests and boosted trees of `ai.onnx.ml`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError, ModelError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT64
from tensorsmith.frontends.onnx import ml_nodes as ml
from tensorsmith.frontends.onnx.node import Node
from tensorsmith.frontends.onnx.tree_tables import LEAF, MEMBER, Array, Forest, evaluate

_TESTS = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_MODES = {f"BRANCH_{test}".encode(): mode for mode, test in enumerate(_TESTS)} | {b"LEAF": LEAF}


def _integers(node: Node, name: str, *counts: int) -> Array:
    return ml.listed(node, name, np.int64, *counts)


def _floats(node: Node, name: str, *counts: int) -> Array:
    """In float64 if they or the input are."""
    array = ml.listed(node, name, np.float32, *counts)
    is_double = node.input(0).dtype is FLOAT64 or array.dtype == np.float64
    return array.astype(np.float64 if is_double else np.float32)


def _tests(node: Node, thresholds: str, count: int) -> tuple[Array, Array, Array]:
    """The features, the thresholds, and where NaN passes."""
    takes_nan = _integers(node, "nodes_missing_value_tracks_true", count, 0) != 0
    features = _integers(node, "nodes_featureids", count)
    return features, _floats(node, thresholds, count), np.resize(takes_nan, count)


def _named_forest(node: Node, kind: str) -> Forest:
    """Before version 5, a node is named by two numbers, and a tree's first node is its root."""
    modes = np.array([_MODES.get(mode, -1) for mode in node.attribute("nodes_modes")], np.int64)
    if not len(modes) or modes.min() < 0:
        raise ModelError(f"nodes_modes must hold {', '.join(map(bytes.decode, _MODES))}")
    trees, ids = (_integers(node, f"nodes_{part}ids", len(modes)) for part in ("tree", "node"))
    names = trees << 32 ^ ids
    order = np.argsort(names, kind="stable")
    if not np.diff(ascending := names[order]).all():
        raise ModelError("two nodes of a tree have the same id")

    def find(in_trees: Array, wanted: Array) -> Array:
        found: Array = order[np.searchsorted(ascending[:-1], in_trees << 32 ^ wanted)]
        for at in np.flatnonzero((trees[found] != in_trees) | (ids[found] != wanted)):
            raise ModelError(f"tree {in_trees[at]} has no node {wanted[at]}")
        return found

    sides = (_integers(node, f"nodes_{side}nodeids", len(modes)) for side in ("true", "false"))
    yes, no = (find(trees, np.where(modes == LEAF, ids, side)) for side in sides)
    weights = _floats(node, f"{kind}_weights")
    *owners, targets = (
        _integers(node, f"{kind}_{part}ids", len(weights)) for part in ("tree", "node", "")
    )
    leaves, roots = find(*owners), np.sort(np.unique(trees, return_index=True)[1])
    # Converters have given weights to inner nodes too, which are never read.
    kept, tests = modes[leaves] == LEAF, _tests(node, "nodes_values", len(modes))
    return Forest(roots, modes, *tests, yes, no, leaves[kept], targets[kept], weights[kept])


def _numbered_forest(node: Node) -> Forest:
    """Version 5 numbers inner nodes and leaves apart. Here the leaves come after the others."""
    modes, weights = _integers(node, "nodes_modes"), _floats(node, "leaf_weights")
    if not np.isin(modes, range(LEAF)).all():
        raise ModelError(f"nodes_modes must hold numbers from 0 to {MEMBER}")

    def find(name: str, is_leaf: Any, *counts: int) -> Array:
        places = _integers(node, name, *counts)
        if ((places < 0) | (places >= np.where(is_leaf, len(weights), len(modes)))).any():
            raise ModelError(f"{name} names a node that does not exist")
        return np.asarray(places + len(modes) * is_leaf)

    count = len(modes)
    children = [
        find(f"nodes_{side}nodeids", _integers(node, f"nodes_{side}leafs", count) != 0, count)
        for side in ("true", "false")
    ]
    values, owners = _floats(node, "membership_values"), np.flatnonzero(modes == MEMBER).tolist()
    sets = [x[~np.isnan(x)] for x in np.split(values, np.flatnonzero(np.isnan(values[:-1])) + 1)]
    if owners and len(sets) != len(owners):
        raise ModelError(f"membership_values has {len(sets)} sets, expected {len(owners)}")
    features, thresholds, takes_nan, yes, no = (
        np.pad(x, (0, len(weights))) for x in (*_tests(node, "nodes_splits", count), *children)
    )
    return Forest(
        find("tree_roots", False),
        np.pad(modes, (0, len(weights)), constant_values=LEAF),
        *(features, thresholds, takes_nan, yes, no),
        np.arange(count, count + len(weights)),
        _integers(node, "leaf_targetids", len(weights)),
        weights,
        {at: one.astype(thresholds.dtype) for at, one in zip(owners, sets, strict=False)},
    )


def _scores(node: Node, forest: Forest, width: int) -> Any:
    x = ml.as_rows(node.input(0))
    last = int(forest.features[forest.modes != LEAF].max(initial=0))
    message = "the trees test feature {}, and the input has {}"
    node.sizing.require(last < x.shape[1], message, last, x.shape[1])
    join = ml.chosen(node, "aggregate_function", "AVERAGE", "SUM", "MIN", "MAX", default=1)
    if join == "AVERAGE":
        return evaluate(forest, x, width) / len(forest.roots)
    return evaluate(forest, x, width, join.lower())


def _plus(scores: Value, base: Array) -> Any:
    return scores + base.astype(scores.dtype.numpy) if len(base) else scores


@ml.converts_ml("TreeEnsemble")
def _ensemble(node: Node) -> Any:
    if not (x := node.input(0)).dtype.is_float:
        raise ArgumentTypeError(f"its input must be floats, got {x.dtype}")
    scores = _scores(node, _numbered_forest(node), node.attribute("n_targets"))
    return ml.transformed(node, scores, x.dtype)


@ml.converts_ml("TreeEnsembleRegressor")
def _regressor(node: Node) -> Any:
    width = node.attribute("n_targets")
    scores = _scores(node, _named_forest(node, "target"), width)
    return ml.transformed(node, _plus(scores, _floats(node, "base_values", width, 0)))


@ml.converts_ml("TreeEnsembleClassifier")
def _classifier(node: Node) -> Any:
    forest, labels = _named_forest(node, "class"), ml.class_labels(node)
    base = _floats(node, "base_values", len(labels), 1, 0)
    if len(labels) == 2 and len(np.unique(forest.targets)) == 1:
        # The one score is the second class's, whichever class the weights name.
        score = _scores(node, replace(forest, targets=0 * forest.targets), 1)
        score = _plus(score, base[-1:] if forest.targets.any() else base[:1])
        is_probability = ml.transform_name(node) == "NONE" and (forest.weights >= 0).all()
        scores = ml.both_sides(score, int(is_probability))
    else:
        scores = _plus(_scores(node, forest, len(labels)), base)
    return ml.best_label(labels, scores), ml.transformed(node, scores)
