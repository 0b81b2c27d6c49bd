"""LightGBM's trees, read from their model text, as one `TreeEnsemble` node."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.graphs.tracing import EXAMPLE_ROWS
from coverfit.tables.encoding import Features

_AT_MOST, _MEMBER = 0, 6  # ONNX's codes for a split's test
_CATEGORICAL, _DEFAULT_LEFT, _KNOWS_NAN = 1, 2, 8  # bits of LightGBM's `decision_type`


@dataclass(frozen=True)
class Forest:
    """The mean raw score of some boosters. It can only be traced: `Graph` runs it."""

    texts: Sequence[str]

    def __call__(self, features: Features) -> np.ndarray:
        """`(rows, outputs)`."""
        found = re.search(r"num_tree_per_iteration=(\d+)", self.texts[0])
        outputs = int(found[1]) if found else 1
        trees = "".join(text.partition("end of trees")[0] for text in self.texts)
        sizes, weights = _numbers(trees, "num_leaves").astype(int), _numbers(trees, "leaf_value")
        targets, alone = np.repeat(np.arange(len(sizes)) % outputs, sizes), np.repeat(sizes == 1, sizes)
        weights = weights / len(self.texts)
        constants = np.bincount(targets[alone], weights[alone], outputs).astype(float)
        if alone.all():
            return zeros(features)[:, None] + constants
        attributes = _splits(trees, sizes[sizes > 1])
        attributes |= {"leaf_weights": weights[~alone], "leaf_targetids": targets[~alone]}
        tensors = ("leaf_weights", "nodes_splits", "nodes_modes", "membership_values")
        matrix: Any = np.column_stack([features.numbers, features.categories])
        return constants + matrix.tape.node(
            "TreeEnsemble",
            [matrix],
            np.zeros((EXAMPLE_ROWS, outputs)),
            domain="ai.onnx.ml",
            n_targets=outputs,
            **{
                name: values if name in tensors else values.astype(int).tolist()
                for name, values in attributes.items()
                if len(values)
            },
        )


def zeros(features: Features) -> np.ndarray:
    """A 0 for each row."""
    return features.numbers[:, :0].sum(1)


def _splits(trees: str, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """The attributes of all splits. `sizes` are the numbers of leaves of the trees that have any."""
    kinds, thresholds = _numbers(trees, "decision_type").astype(int), _numbers(trees, "threshold")
    by_set = kinds & _CATEGORICAL > 0
    # In a column that had no missing value, LightGBM sends one where 0 would go.
    missing_left = np.where(kinds & _KNOWS_NAN, kinds & _DEFAULT_LEFT > 0, thresholds >= 0)
    first_leaves = np.cumsum(sizes) - sizes
    roots = first_leaves - np.arange(len(sizes))
    found = {
        "tree_roots": roots,
        "nodes_featureids": _numbers(trees, "split_feature"),
        "nodes_splits": thresholds,
        "nodes_modes": np.where(by_set, _MEMBER, _AT_MOST).astype(np.uint8),
        "nodes_missing_value_tracks_true": missing_left & ~by_set,
        "membership_values": _members(trees),
    }
    leaves, nodes = np.repeat(first_leaves, sizes - 1), np.repeat(roots, sizes - 1)
    for side, branch in (("left", "true"), ("right", "false")):
        children = _numbers(trees, f"{side}_child").astype(int)
        found[f"nodes_{branch}leafs"] = children < 0
        found[f"nodes_{branch}nodeids"] = np.where(children < 0, leaves + ~children, nodes + children)
    return found


def _members(trees: str) -> np.ndarray:
    """Each category split's codes, ended by NaN. LightGBM writes them as bit sets, in the splits' order."""
    widths = 32 * np.diff(_numbers(trees, "cat_boundaries").astype(int))
    widths = widths[widths > 0]  # each tree's boundaries start anew at 0
    ends, words = np.cumsum(widths), _numbers(trees, "cat_threshold").astype("<u4")
    bits = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    codes = bits - (ends - widths)[np.searchsorted(ends, bits, "right")]
    return np.insert(codes.astype(float), np.searchsorted(bits, ends), np.nan)


def _numbers(trees: str, name: str) -> np.ndarray:
    """The values on every tree's line of that name."""
    return np.array(" ".join(re.findall(f"\n{name}=(.*)", trees)).split(), np.float64)
