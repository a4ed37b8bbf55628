"""Speed beside onnxruntime. Run `python -m benchmarks` from the repository root."""
