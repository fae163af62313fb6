"""Reads the trees from the attributes of ONNX-ML's tree ensembles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import Array
from ..layers.trees import TreeNodes, real_thresholds
from ..tracer import check_shape
from .node import OnnxNode

FLOAT_TYPE = "#float_type"  # an attribute that is added to each node: the type of the inputs

_MOST_TARGETS = 1 << 14  # since every leaf is given a value for each

# The tests of a split, in the order in which opset 5 numbers them.
_MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
_AT_MOST, _BELOW, _AT_LEAST, _ABOVE, _EQUAL, _UNEQUAL, _MEMBER = range(len(_MODES))


def numbers(node: OnnxNode, name: str, default: Any = None) -> Array:
    """Return an attribute that is a list of floats or a tensor, as a vector of float64."""
    found = node.get(f"{name}_as_tensor", node.get(name, default))
    return np.ravel(node.need(name) if found is None else found).astype(np.float64)


def listed_trees(node: OnnxNode, prefix: str, columns: int) -> TreeNodes:
    """Return the trees up to opset 3, whose nodes and leaf values are listed with their ids.

    `prefix` starts the names of the attributes that hold the leaf values.
    """
    tree_ids, node_ids = (_integers(node, f"nodes_{name}") for name in ("treeids", "nodeids"))
    places = {key: n for n, key in enumerate(zip(tree_ids, node_ids, strict=True))}

    def find(trees: Sequence[int], nodes: Sequence[int]) -> Array:
        return np.array([places.get(key, -1) for key in zip(trees, nodes, strict=True)], np.int64)

    modes = np.array([-1 if x == "LEAF" else _MODES.index(x) for x in node.need("nodes_modes")])
    sides = [find(tree_ids, _integers(node, f"nodes_{x}nodeids")) for x in ("true", "false")]
    children = np.stack(sides, 1)
    owners = find(*(_integers(node, f"{prefix}_{name}") for name in ("treeids", "nodeids")))
    if np.any(children[modes >= 0] < 0) or np.any(owners < 0):
        raise ValueError("a tree refers to a node that it does not have")
    children[modes < 0] = -1
    values = _leaf_values(
        len(modes),
        columns,
        owners,
        _integers(node, f"{prefix}_ids"),
        numbers(node, f"{prefix}_weights"),
    )
    roots = np.sort(np.unique(tree_ids, return_index=True)[1])
    return _with_tests(node, roots, children, modes, numbers(node, "nodes_values"), values, {})


def numbered_trees(node: OnnxNode) -> TreeNodes:
    """Return the trees of opset 5, which numbers its splits and its leaves apart."""
    modes, weights = numbers(node, "nodes_modes").astype(np.int64), numbers(node, "leaf_weights")
    splits, leaves = len(modes), len(weights)
    children = np.full((splits + leaves, 2), -1)
    for side, name in enumerate(("true", "false")):
        ids, is_leaf = (np.array(_integers(node, f"nodes_{name}{x}")) for x in ("nodeids", "leafs"))
        if np.any((ids < 0) | (ids >= np.where(is_leaf, leaves, splits))):
            raise ValueError("a tree refers to a node that it does not have")
        children[:splits, side] = np.where(is_leaf, splits + ids, ids)
    owners, targets = splits + np.arange(leaves), _integers(node, "leaf_targetids")
    values = _leaf_values(splits + leaves, node.need("n_targets"), owners, targets, weights)
    listed = numbers(node, "membership_values", ())
    groups = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)  # each ends in a NaN
    sets = dict(
        zip(np.flatnonzero(modes == _MEMBER).tolist(), (x[:-1] for x in groups[:-1]), strict=True)
    )
    if not all(map(len, sets.values())):
        raise ValueError("a test of membership has no members")
    roots, thresholds = np.array(_integers(node, "tree_roots")), numbers(node, "nodes_splits")
    if np.any((modes < 0) | (modes >= len(_MODES))) or np.any(roots < 0):
        raise ValueError("a tree has an unknown mode or root")
    return _with_tests(node, roots, children, modes, thresholds, values, sets)


def _integers(node: OnnxNode, name: str) -> list[int]:
    return list(map(int, node.need(name)))


def _leaf_values(
    count: int, columns: int, owners: Array, targets: Sequence[int], weights: Array
) -> Array:
    """Return `(count, columns)`, with each weight added at its node and its target."""
    if columns > _MOST_TARGETS:
        raise ValueError(f"it has {columns:,} targets, past the limit of {_MOST_TARGETS:,}")
    if min(targets) < 0:
        raise ValueError("a leaf has a negative target")
    values = np.zeros(check_shape([count, columns]))
    np.add.at(values, (owners, np.array(targets)), weights)
    return values


def _with_tests(
    node: OnnxNode,
    roots: Array,
    children: Array,
    modes: Array,
    thresholds: Array,
    values: Array,
    sets: Mapping[int, Array],
) -> TreeNodes:
    """Turn every kind of test into "at most" or "is a member", exchanging children where needed.

    `children` has the child for a true test first. The other arrays may leave out final leaves.
    """
    count = len(children)
    features = np.array(_integers(node, "nodes_featureids"))
    nan_is_true = np.array(node.get("nodes_missing_value_tracks_true") or [0] * len(modes)) != 0
    if not len(modes) == len(thresholds) == len(features) == len(nan_is_true):
        raise ValueError("the attributes of the nodes differ in length")
    is_turned = np.isin(modes, (_AT_LEAST, _ABOVE, _UNEQUAL))
    missing_left = (nan_is_true | (modes == _UNEQUAL)) != is_turned
    limits = real_thresholds(thresholds, node.need(FLOAT_TYPE), np.isin(modes, (_BELOW, _AT_LEAST)))
    is_turned, features, limits, missing_left = (
        np.pad(each, (0, count - len(modes)))
        for each in (is_turned, features, limits, missing_left)
    )
    singles = np.flatnonzero(np.isin(modes, (_EQUAL, _UNEQUAL))).tolist()
    members = {n: [thresholds[n]] for n in singles} | {n: x.tolist() for n, x in sets.items()}
    children = np.where(is_turned[:, None], children[:, ::-1], children)
    return TreeNodes(
        roots, children, features, limits, missing_left, values, np.ones(count), members
    )
