"""What is timed: a network and seeded inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from . import networks

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    network: Callable[[], onnx.ModelProto]
    feeds: Feeds


def images(batch: int, name: str = "image", seed: int = 0) -> Feeds:
    return {name: np.random.default_rng(seed).standard_normal((batch, 3, 224, 224), np.float32)}


def tokens(batch: int, length: int) -> Feeds:
    """Sentences of random tokens. Each after the first ends in more padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    lengths = np.maximum(length - np.arange(batch), 1)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


WORKLOADS = {
    "resnet50": Workload(networks.resnet50, images(1)),
    "mobilenet_v2": Workload(networks.mobilenet_v2, images(1)),
    "minilm_1x128": Workload(networks.minilm, tokens(1, 128)),
    "minilm_1x16": Workload(networks.minilm, tokens(1, 16)),
    "minilm_16x128": Workload(networks.minilm, tokens(16, 128)),
}
