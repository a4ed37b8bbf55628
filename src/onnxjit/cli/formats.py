"""What `onnxjit dump` can write, and how `run` can lay an image out."""

import enum

Format = enum.StrEnum("Format", "text json dot svg png html onnx jaxpr stablehlo llvm asm")
Layout = enum.StrEnum("Layout", "chw hwc")
