"""The `ai.onnx.ml` domain. Its parameters are attributes, not operands."""

ML = "ai.onnx.ml::"
