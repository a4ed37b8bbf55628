"""The operator rules, one family a file. Importing a file registers its rules."""

from . import (  # noqa: F401
    activations,
    casts,
    control,
    convolution,
    elementwise,
    indexing,
    linalg,
    normalization,
    padding,
    pooling,
    reductions,
    resize,
    shapes,
    winograd,
)
