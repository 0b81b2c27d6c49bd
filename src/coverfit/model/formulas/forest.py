"""LightGBM's trees, read from their model text, as one `TreeEnsemble` node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.model.encoding import Features
from coverfit.model.tracing import EXAMPLE_ROWS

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
        constants, parts = np.zeros(outputs), defaultdict(list)
        nodes = leaves = 0
        for text in self.texts:
            for index, block in enumerate(text.partition("end of trees")[0].split("\nTree=")[1:]):
                tree = dict(line.split("=") for line in block.split("\n")[1:] if line)
                weights = _numbers(tree["leaf_value"]) / len(self.texts)
                if len(weights) == 1:
                    constants[index % outputs] += weights[0]
                    continue
                own = {
                    "tree_roots": [nodes],
                    "leaf_weights": weights,
                    "leaf_targetids": np.full(len(weights), index % outputs),
                }
                for name, values in (own | _splits(tree, nodes, leaves)).items():
                    parts[name].append(values)
                nodes, leaves = nodes + len(weights) - 1, leaves + len(weights)
        if not nodes:
            return zeros(features)[:, None] + constants
        attributes = {name: np.concatenate(values) for name, values in parts.items()}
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


def _splits(tree: dict[str, str], nodes: int, leaves: int) -> dict[str, np.ndarray]:
    """The attributes of one tree's splits, after so many `nodes` and `leaves` of other trees."""
    kinds, thresholds = _numbers(tree["decision_type"]).astype(int), _numbers(tree["threshold"])
    by_set = kinds & _CATEGORICAL > 0
    members = [np.zeros(0)]
    if by_set.any():
        starts = _numbers(tree["cat_boundaries"]).astype(int) * 32
        bits = np.unpackbits(_numbers(tree["cat_threshold"]).astype("<u4").view(np.uint8), bitorder="little")
        for position in thresholds[by_set].astype(int):
            members += [np.flatnonzero(bits[starts[position] : starts[position + 1]]), np.array([np.nan])]
    # In a column that had no missing value, LightGBM sends one where 0 would go.
    missing_left = np.where(kinds & _KNOWS_NAN, kinds & _DEFAULT_LEFT > 0, thresholds >= 0)
    found = {
        "nodes_featureids": _numbers(tree["split_feature"]),
        "nodes_splits": thresholds,
        "nodes_modes": np.where(by_set, _MEMBER, _AT_MOST).astype(np.uint8),
        "nodes_missing_value_tracks_true": missing_left & ~by_set,
        "membership_values": np.concatenate(members),
    }
    for side, branch in (("left", "true"), ("right", "false")):
        children = _numbers(tree[f"{side}_child"]).astype(int)
        found[f"nodes_{branch}leafs"] = children < 0
        found[f"nodes_{branch}nodeids"] = np.where(children < 0, leaves + ~children, nodes + children)
    return found


def _numbers(text: str) -> np.ndarray:
    return np.array(text.split(), np.float64)
