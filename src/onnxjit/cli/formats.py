"""What `onnxjit dump` can write."""

import enum

Format = enum.StrEnum("Format", "text json dot svg png html onnx jaxpr stablehlo")
