"""Lays decision trees out as the tables that `walk_trees` reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.trees import JOINS, LANES, ordered_keys, walk_trees

Array: TypeAlias = NDArray[Any]

# In the order of their numbers in TreeEnsemble.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
# Bagging and its kin have a node for each tree. Tables of few sizes let those share kernels.
_PADDED_UP_TO = 1 << 14
_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Forest:
    """A node leads to `yes` if its feature passes the test, or is NaN where `takes_nan`. `members`
    are the sets of those that test for one. Each of `weights` is that of a leaf for a target."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    takes_nan: Array
    yes: Array
    no: Array
    leaves: Array
    targets: Array
    weights: Array
    members: Mapping[int, Array] = field(default_factory=dict)


def padded(table: Array) -> Array:
    """A small table, with its last row repeated up to a power of two."""
    extra = (1 << (len(table) - 1).bit_length()) - len(table) if len(table) < _PADDED_UP_TO else 0
    return np.concatenate([table, table[-1:].repeat(extra, 0)])


def evaluate(forest: Forest, x: Value, width: int, join: str = "sum") -> Any:
    """For each row of `x`, the joined weights for each of `width` targets. They are 0 if there are
    none."""
    is_leaf = forest.modes == LEAF
    if not len(forest.roots):
        raise ModelError("it has no trees")
    if (forest.features[~is_leaf] < 0).any():
        raise ModelError("a node tests a negative feature")
    if ((forest.targets < 0) | (forest.targets >= width)).any():
        raise ModelError(f"a leaf has a weight for none of the {width} targets")
    lowest, highest = _reach(forest, width)
    # A boosted classifier has trees for each class. Their leaves need only one value each.
    is_narrow = bool((lowest >= highest).all())
    roots, columns = _groups(forest.roots, highest.clip(0) * is_narrow)
    neutral, numbers = JOINS[join][1], np.cumsum(is_leaf) * is_leaf
    values = np.full((is_leaf.sum() + 1, 1 if is_narrow else width), neutral, forest.weights.dtype)
    places = numbers[forest.leaves], forest.targets * (not is_narrow)
    _UFUNCS[join].at(values, places, forest.weights)
    tables = padded(_nodes(forest, roots.ravel(), numbers)), padded(values), columns
    keys = ordered_keys(ops.cast(x, forest.thresholds.dtype))
    runs = walk_trees(keys, *map(x.graph.shared_constant, tables), roots.shape[1], width, join)
    joined = getattr(ops, join)(runs, 0) if runs.shape[0] > 1 else ops.squeeze(runs, [0])
    return ops.where(ops.equal(joined, neutral), 0, joined) if neutral else joined


def _reach(forest: Forest, width: int) -> tuple[Array, Array]:
    """The lowest and the highest target of each tree."""
    lowest, highest = np.full(len(forest.modes), width), np.full(len(forest.modes), -1)
    np.minimum.at(lowest, forest.leaves, forest.targets)
    np.maximum.at(highest, forest.leaves, forest.targets)
    for level in reversed(_levels(forest)):
        yes, no = forest.yes[level], forest.no[level]
        lowest[level] = np.minimum(lowest[yes], lowest[no])
        highest[level] = np.maximum(highest[yes], highest[no])
    return lowest[forest.roots], highest[forest.roots]


def _levels(forest: Forest) -> list[Array]:
    """The nodes that are no leaves, each after all that lead to it."""
    is_inner, children = forest.modes != LEAF, np.stack([forest.yes, forest.no], 1)
    parents = np.bincount(children[is_inner].ravel(), minlength=len(is_inner))
    levels = [np.flatnonzero(is_inner & (parents == 0))]
    while len(levels[-1]):
        below, counts = np.unique(children[levels[-1]], return_counts=True)
        parents[below] -= counts
        levels.append(below[is_inner[below] & (parents[below] == 0)])
    if parents.any():
        raise ModelError("a tree has a cycle")
    return levels


def _groups(roots: Array, targets: Array) -> tuple[Array, Array]:
    """Rows of roots that share a target, filled up with -1, and the target of each row."""
    used, counts = np.unique(targets, return_counts=True)
    most = int(counts.max())
    lanes = -(-most // -(-most // LANES))
    rows = [
        np.append(roots[targets == target], np.full(-count % lanes, -1)).reshape(-1, lanes)
        for target, count in zip(used, counts, strict=True)
    ]
    return np.concatenate(rows), used.repeat(list(map(len, rows))).astype(np.int32)


def _nodes(forest: Forest, roots: Array, numbers: Array) -> Array:
    """The table of `roots`, and then of the two children of each inner node."""
    features, low, width, yes, no = _ranges(forest, numbers)
    is_inner = width != 0
    held = np.concatenate([roots, np.stack([no[is_inner], yes[is_inner]], 1).ravel()])
    first = len(roots) + 2 * (np.cumsum(is_inner) - 1)
    first = np.where(is_inner[held], first[held], np.arange(len(held)))
    columns = features[held], low[held], width[held], first
    return np.stack(columns, 1, dtype=low.dtype, casting="unsafe")


def _ranges(forest: Forest, numbers: Array) -> list[Array]:
    """Each node's test as a range of keys, with more nodes for sets, and last an empty leaf."""
    modes, takes_nan, keys = forest.modes, forest.takes_nan, ordered_keys(forest.thresholds)
    is_leaf, is_above = modes == LEAF, np.isin(modes, (GTE, GT))
    zero, one = keys.dtype.type(0), keys.dtype.type(1)
    is_equality = np.isin(modes, (EQ, NEQ))
    # No number passes a test against NaN, and no number has the key 1.
    is_below = np.isin(modes, (LEQ, LT)) | (keys == 0) & is_above
    keys = np.where(keys == 0, one + (modes == LT), keys)
    low = np.where(is_below, one - takes_nan, keys + (modes == GT))
    stop = np.where(is_below, keys + (modes != LT), np.where(is_equality, keys + 1, takes_nan))
    low = np.where(is_leaf, numbers.astype(keys.dtype), low)
    width = np.where(is_leaf, zero, stop - low)
    yes = np.where(modes == NEQ, forest.no, forest.yes)
    no = np.where(modes == NEQ, forest.yes, forest.no)
    table = [forest.features * ~is_leaf, low, width, yes, no]
    added: list[tuple[int, ...]] = []

    def search(node: int, members: list[int]) -> tuple[int, ...]:
        """The root of a binary search."""
        half, sides = (len(members) + 1) // 2, [yes[node], no[node]]
        for side, part in enumerate([members[:half], members[half:]] if members[1:] else []):
            added.append(search(node, part))
            sides[side] = len(modes) + len(added) - 1
        return table[0][node], members[0], members[half - 1] - members[0] + 1, *sides

    for node in np.flatnonzero((modes == MEMBER) | (modes == EQ) & takes_nan).tolist():
        own = ordered_keys(forest.members[node]) if modes[node] == MEMBER else [keys[node]]
        members = sorted({*map(int, own), *[0] * int(takes_nan[node])}) or [1]
        for column, entry in zip(table, search(node, members), strict=True):
            column[node] = entry
    more = zip(*added, (0,) * len(table), strict=True)
    return [np.append(a, np.array(b, a.dtype)) for a, b in zip(table, more, strict=True)]
