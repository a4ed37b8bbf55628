"""Tree ensembles. Every sample walks down all the trees at once, a level a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.types import NDArray

from ...registry import Ints
from ...rounding import quotient
from ...settings import varying
from .scores import best_label, classifier, feature_rows, for_both_classes, regressor, transformed

# In the order of the numbers that TreeEnsemble gives them.
_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
_COMPARISONS = (lax.le, lax.lt, lax.ge, lax.gt, lax.eq, lax.ne)
_AGGREGATES: dict[str, Callable[..., Array]] = {
    "AVERAGE": jnp.nansum,
    "SUM": jnp.nansum,
    "MIN": jnp.nanmin,
    "MAX": jnp.nanmax,
}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# Samples go through in batches of about this many paths, which stay in the cache.
_PATHS_AT_ONCE = 2**15


@dataclass(frozen=True)
class _Forest:
    """A position is the index of a branch or, if negative, the complement of a leaf's."""

    roots: NDArray
    features: NDArray
    modes: NDArray
    thresholds: NDArray
    # For each branch, where a false and a true test lead.
    children: NDArray
    missing_is_true: NDArray
    # For each leaf and target, what the leaf contributes; NaN where nothing.
    leaves: NDArray
    # The values that branches test for membership, a row each, filled up with NaN.
    members: NDArray | None = None

    def scores(self, x: Array, aggregate: str) -> Array:
        rows = feature_rows(x)
        if (
            self.features.size
            and not 0 <= self.features.min() <= self.features.max() < rows.shape[1]
        ):
            raise ValueError(f"the trees read {self.features.max() + 1} features")
        rows = rows.astype(np.result_type(rows.dtype, self.thresholds.dtype))
        combine = _AGGREGATES[aggregate]

        def score(row: Array) -> Array:
            votes = jnp.asarray(self.leaves, rows.dtype)[~self._descend(row)]
            # In float32 the order of the trees would decide between classes with equal votes.
            total = combine(votes.astype(np.float64), 0)
            return jnp.where(jnp.isnan(total), 0, total).astype(rows.dtype)

        totals: Array = lax.map(score, rows, batch_size=max(_PATHS_AT_ONCE // len(self.roots), 1))
        return quotient(totals, len(self.roots)) if aggregate == "AVERAGE" else totals

    def _descend(self, row: Array) -> Array:
        def step(_: Array, positions: Array) -> Array:
            def of_branch(column: NDArray) -> Array:
                return (
                    jnp.asarray(column).at[jnp.maximum(positions, 0)].get(mode="promise_in_bounds")
                )

            value = row.at[of_branch(self.features)].get(mode="promise_in_bounds")
            taken = jnp.isnan(value) & (
                self.missing_is_true.any() and of_branch(self.missing_is_true)
            )
            for mode in (used := np.unique(self.modes)):
                if self.members is not None and _MODES[mode] == "MEMBER":
                    holds = (of_branch(self.members) == value[:, None]).any(1)
                else:
                    holds = _COMPARISONS[mode](value, of_branch(self.thresholds).astype(row.dtype))
                taken |= holds & (len(used) == 1 or of_branch(self.modes) == mode)
            children = of_branch(self.children)
            return jnp.where(
                positions < 0, positions, jnp.where(taken, children[:, 1], children[:, 0])
            )

        roots, depth = jnp.asarray(self.roots), self._depth()
        return lax.fori_loop(0, depth, step, varying(roots)) if depth else roots

    def _depth(self) -> int:
        level = self.roots
        for depth in range(len(self.children) + 1):
            if not (level := np.unique(level[level >= 0])).size:
                return depth
            level = self.children[level].ravel()
        raise ValueError("a tree has a cycle")


def _numbers(attrs: Mapping[str, Any], name: str) -> NDArray:
    """An attribute that is a list of float32, or a tensor where it needs float64."""
    tensor = attrs.get(f"{name}_as_tensor")
    return np.asarray(attrs.get(name, ()), np.float32) if tensor is None else tensor.ravel()


def _missing_is_true(attrs: Mapping[str, Any]) -> NDArray:
    default = [0] * len(attrs["nodes_featureids"])
    return np.array(attrs.get("nodes_missing_value_tracks_true") or default, bool)


def _listed_forest(attrs: Mapping[str, Any], prefix: str, targets: int) -> _Forest:
    """The older form, which lists branches and leaves together under tree and node numbers."""
    trees, modes = np.array(attrs["nodes_treeids"]), np.array(attrs["nodes_modes"])
    is_branch = modes != "LEAF"
    positions = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    keys = zip(attrs["nodes_treeids"], attrs["nodes_nodeids"], strict=True)
    by_key = dict(zip(keys, positions.tolist(), strict=True))

    def find(tree_ids: Ints, node_ids: Ints) -> NDArray:
        return np.array([by_key[key] for key in zip(tree_ids, node_ids, strict=True)], np.int32)

    children = [
        find(trees[is_branch].tolist(), np.array(attrs[f"nodes_{side}nodeids"])[is_branch].tolist())
        for side in ("false", "true")
    ]
    owners = find(attrs[f"{prefix}_treeids"], attrs[f"{prefix}_nodeids"])
    columns, weights = np.array(attrs[f"{prefix}_ids"]), _numbers(attrs, f"{prefix}_weights")
    leaves = np.full(((~is_branch).sum(), targets), np.nan, weights.dtype)
    cells = ~owners[owners < 0], columns[owners < 0]
    leaves[cells] = 0
    np.add.at(leaves, cells, weights[owners < 0])
    return _Forest(
        positions[np.unique(trees, return_index=True)[1]].astype(np.int32),
        np.array(attrs["nodes_featureids"], np.int32)[is_branch],
        np.array(
            [_MODES.index(mode.removeprefix("BRANCH_")) for mode in modes[is_branch]], np.int8
        ),
        _numbers(attrs, "nodes_values")[is_branch],
        np.stack(children, 1),
        _missing_is_true(attrs)[is_branch],
        leaves,
    )


@regressor("TreeEnsembleRegressor")
def tree_regressor(
    x: Array, *, aggregate_function: str, post_transform: str, n_targets: int = 1, **attrs: Any
) -> Array:
    scores = _listed_forest(attrs, "target", n_targets).scores(x, aggregate_function)
    base = _numbers(attrs, "base_values")
    return transformed(scores + base if base.size else scores, post_transform).astype(np.float32)


@classifier("TreeEnsembleClassifier")
def tree_classifier(
    x: Array, *, classlabels_int64s: Ints, post_transform: str, **attrs: Any
) -> tuple[Array, Array]:
    scores = _listed_forest(attrs, "class", len(classlabels_int64s)).scores(x, "SUM")
    if (base := _numbers(attrs, "base_values")).size:
        scores = scores + base
    if len(classlabels_int64s) == 2 and len(set(attrs["class_ids"])) == 1:
        # The one column that the leaves fill speaks for the second class.
        margin = scores[:, attrs["class_ids"][0], None]
        is_probability = post_transform == "NONE" and (_numbers(attrs, "class_weights") >= 0).all()
        scores = jnp.hstack([1 - margin, margin]) if is_probability else for_both_classes(margin)
    labels = best_label(scores, classlabels_int64s)
    return labels, transformed(scores, post_transform).astype(np.float32)


@regressor("TreeEnsemble")
def tree_ensemble(
    x: Array, *, aggregate_function: int, post_transform: int, n_targets: int = 1, **attrs: Any
) -> Array:
    def children(side: str) -> NDArray:
        ids = np.array(attrs[f"nodes_{side}nodeids"], np.int32)
        return np.where(attrs[f"nodes_{side}leafs"], ~ids, ids)

    weights, modes = attrs["leaf_weights"], attrs["nodes_modes"]
    leaves = np.full((len(weights), n_targets), np.nan, weights.dtype)
    leaves[np.arange(len(weights)), attrs["leaf_targetids"]] = weights
    forest = _Forest(
        np.array(attrs["tree_roots"], np.int32),
        np.array(attrs["nodes_featureids"], np.int32),
        modes,
        attrs["nodes_splits"],
        np.stack([children("false"), children("true")], 1),
        _missing_is_true(attrs),
        leaves,
        _member_table(attrs["membership_values"], modes) if "membership_values" in attrs else None,
    )
    scores = forest.scores(x, list(_AGGREGATES)[aggregate_function])
    return transformed(scores, _TRANSFORMS[post_transform]).astype(x.dtype)


def _member_table(values: NDArray, modes: NDArray) -> NDArray:
    """`values` has the set of each branch that tests for membership, with a NaN after it."""
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    table = np.full((len(modes), max(map(len, sets))), np.nan, values.dtype)
    for branch, members in zip(np.flatnonzero(modes == _MODES.index("MEMBER")), sets, strict=False):
        table[branch, : len(members)] = members
    return table
