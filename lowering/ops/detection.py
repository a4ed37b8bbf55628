"""Picking among bounding boxes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import NDArray, TensorType, Type

from ..registry import Namespace, Tensor, data_sized, op
from ..rounding import rounded
from ..settings import varying
from .elementwise import materialize
from .inference import like_first_operand, shape_of
from .ml.scores import sample_count
from .selection import true_positions

BOX_BOUNDS, LIST_PICKS = INTERNAL + "BoxBounds", INTERNAL + "ListPicks"


def overlaps(box: Sequence[Array], boxes: Sequence[Array]) -> Array:
    """The intersection over union of one box with each. A box is two low and two high bounds."""

    def area(top: Array, left: Array, bottom: Array, right: Array) -> Array:
        return rounded(jnp.maximum(bottom - top, 0) * jnp.maximum(right - left, 0))

    lows = map(jnp.maximum, box[:2], boxes[:2], strict=True)
    shared = area(*lows, *map(jnp.minimum, box[2:], boxes[2:], strict=True))
    return jnp.where(shared > 0, shared / (area(*box) + area(*boxes) - shared), 0)


def suppress(boxes: Array, scores: Array, open: Array, most: int, overlap: Array | float) -> Array:
    """Greedily pick up to `most` of the open boxes. Gives their indices, followed by -1."""
    # Sorting takes long, and most classes have no open box.
    none = varying(jnp.full(most, -1, np.int32))
    picked: Array = lax.cond(
        open.any(), lambda: _greedy(boxes, scores, open, none, overlap), lambda: none
    )
    return picked


def _greedy(boxes: Array, scores: Array, open: Array, none: Array, overlap: Array | float) -> Array:
    """A box that is closed has the rank `count`. XLA is fastest on a vector for each bound."""
    order, count = jnp.argsort(-scores, stable=True).astype(np.int32), len(scores)
    bounds = [*materialize(boxes[order].reshape(count, 4).T)]

    def pick(state: tuple[Array, ...]) -> tuple[Array, ...]:
        done, picked, best, ranks = state
        stays = (ranks != best) & ~(overlaps([x[best] for x in bounds], bounds) > overlap)
        ranks = jnp.where(stays, ranks, count)
        return done + 1, picked.at[done].set(order[best]), ranks.min(), ranks

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[0] < len(none)) & (state[2] < count)

    ranks = jnp.where(open[order], jnp.arange(count, dtype=np.int32), count)
    start: tuple[Array, ...] = jnp.int32(0), none, ranks.min(), ranks
    return lax.while_loop(goes_on, pick, varying(start))[1]


@op(BOX_BOUNDS, axes="bn_->bn_", shape=like_first_operand)
def box_bounds(xp: Namespace, boxes: Tensor, *, center_point_box: int) -> Tensor:
    """The two low bounds of each box, and then the two high ones."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        return xp.concatenate([first - second / 2, first + second / 2], -1)
    return xp.concatenate([xp.minimum(first, second), xp.maximum(first, second)], -1)


def picks(bounds: Array, scores: Array, open: Array, most: int, overlap: Array | float) -> Array:
    """What `suppress` gives for each image and class."""
    batch, classes, _ = scores.shape
    if scores.size == 0:
        return jnp.full((batch, classes, most), -1, np.int32)

    def for_class(row: Array) -> Array:
        at = divmod(row, classes)
        return suppress(bounds[at[0]], scores[at], open[at], most, overlap)

    # One class after another: most have few boxes to pick, and vmap would wait for the longest.
    rows: Array = lax.map(for_class, jnp.arange(batch * classes))
    return rows.reshape(batch, classes, most)


def _listed_types(rows: Dim) -> list[Type]:
    int64 = np.dtype(np.int64)
    return [TensorType(int64, (1,)), TensorType(int64, (rows, 3))]


@op(LIST_PICKS, types=lambda node: _listed_types(dims.product(shape_of(node.input(0)))))
def list_picks(xp: Namespace, picked: Tensor) -> tuple[Array, Array]:
    """Their number, and for each its image, class and box."""
    _, classes, most = picked.shape
    total, slots = true_positions(picked.ravel() >= 0)
    boxes = picked.ravel()[slots].astype(slots.dtype)
    return total, xp.stack([slots // most // classes, slots // most % classes, boxes], 1)


@data_sized(
    "NonMaxSuppression",
    lambda attrs: [0],
    static="most",
    types=lambda _: _listed_types(dims.fresh()),
)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: NDArray | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    true_count: Array | None = None,
    *,
    center_point_box: int,
) -> tuple[Array, Array]:
    """The boxes from `true_count` on are padding."""
    batch, _, count = scores.shape
    if boxes.shape != (batch, count, 4):
        raise ValueError(f"the boxes must have the shape {(batch, count, 4)}")
    limit = 0 if most is None else min(most.item(), count)
    if limit <= 0 or scores.size == 0:
        return jnp.zeros(1, np.int64), jnp.zeros((0, 3), np.int64)
    open = jnp.ones(scores.shape, bool) if least_score is None else scores > least_score.reshape(())
    open = open if true_count is None else open & (jnp.arange(count) < true_count)
    bounds = box_bounds(jnp, boxes, center_point_box=center_point_box)
    return list_picks(
        jnp, picks(bounds, scores, open, limit, 0.0 if overlap is None else overlap.reshape(()))
    )


def _decoded(offsets: Array, priors: Array, code_type: int | str) -> Array:
    """Boxes as pairs of corners, from their offsets to the prior boxes."""
    # Caffe's enumeration comes by number, by name or by its full name.
    code = str(code_type).rpartition(".")[2].upper()
    if code in ("1", "CORNER"):
        return priors + offsets
    if code not in ("2", "CENTER_SIZE"):
        raise NotImplementedError(f"code_type {code_type!r} is not supported")
    extent = priors[..., 1, :] - priors[..., 0, :]
    centre = priors.mean(-2) + offsets[..., 0, :] * extent
    half = jnp.exp(offsets[..., 1, :]) * extent / 2
    return jnp.stack([centre - half, centre + half], -2)


def _detections_types(node: Node) -> list[Type]:
    rows = sample_count(node) * node.attrs["keep_top_k"]
    return [TensorType(np.dtype(np.float32), (1, 1, rows, 7))]


@op("DetectionOutput", types=_detections_types)
def detection_output(
    offsets: Array,
    scores: Array,
    priors: Array,
    *,
    num_classes: int,
    keep_top_k: int,
    nms_threshold: float,
    code_type: int | str = "CORNER",
    share_location: int = 1,
    background_label_id: int = 0,
    variance_encoded_in_target: int = 0,
    confidence_threshold: float = 0.0,
    top_k: int = -1,
    clip: int = 0,
    group_by_classes: int = 0,
    eta: float = 1.0,
    normalized_bbox: int = 1,
) -> Array:
    """The last layer of Caffe's SSD, with its results laid out as OpenCV does.

    A row is image, class, score and corners. Rows go by image and score; zeros follow.
    """
    if eta != 1 or not normalized_bbox or keep_top_k < 0:
        raise NotImplementedError("eta, boxes in pixels and an open keep_top_k are not supported")
    batch, count = len(offsets), priors.shape[2] // 4
    corners, *variances = priors[0].reshape(-1, count, 2, 2)
    sets = 1 if share_location else num_classes
    offsets = offsets.reshape(batch, count, sets, 2, 2).swapaxes(1, 2)
    boxes = _decoded(
        offsets if variance_encoded_in_target else offsets * variances[0], corners, code_type
    )
    boxes = jnp.broadcast_to(
        jnp.clip(boxes, 0, 1) if clip else boxes, (batch, num_classes, count, 2, 2)
    )

    def for_class(label: Array, image: Array, boxes: Array, scores: Array) -> tuple[Array, Array]:
        scores, best = lax.top_k(scores, min(top_k, count) if top_k > 0 else count)
        open = (scores > confidence_threshold) & (label != background_label_id)
        picked = suppress(boxes[best], scores, open, keep_top_k, nms_threshold)
        header = jnp.broadcast_to(jnp.stack([image, label]).astype(scores.dtype), (keep_top_k, 2))
        rows = jnp.hstack([header, scores[picked, None], boxes[best[picked]].reshape(-1, 4)])
        return rows, jnp.where(picked >= 0, scores[picked], -np.inf)

    def for_image(image: Array, boxes: Array, scores: Array) -> tuple[Array, Array]:
        labels = jnp.arange(num_classes)
        rows, ranked = jax.vmap(for_class, (0, None, 0, 1))(labels, image, boxes, scores)
        kept = lax.top_k(ranked.ravel(), keep_top_k)[1]
        kept = jnp.sort(kept) if group_by_classes else kept
        return rows.reshape(-1, 7)[kept], ranked.ravel()[kept] > -np.inf

    rows, valid = jax.vmap(for_image)(
        jnp.arange(batch), boxes, scores.reshape(batch, count, num_classes)
    )
    total, slots = true_positions(valid.ravel())
    filled = jnp.arange(valid.size)[:, None] < total
    return jnp.where(filled, rows.reshape(-1, 7)[slots], 0)[None, None]
