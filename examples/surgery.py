"""Edit a model with onnx-graphsurgeon, and compile the result.

MiniLM returns a state for each token. This appends the pooling that makes them one embedding.
"""

import numpy as np
import onnx_graphsurgeon as gs
from huggingface_hub import hf_hub_download

import onnxjit


def main() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = onnxjit.optimize(onnxjit.load(path)).to_graphsurgeon()

    embedding = gs.Variable("embedding", np.float32)
    (mean,) = graph.layer(
        op="ReduceMean",
        inputs=[graph.outputs[0], np.array([1])],
        outputs=["mean"],
        attrs={"keepdims": 0},
    )
    graph.layer(op="LpNormalization", inputs=[mean], outputs=[embedding])
    graph.outputs = [embedding]

    model = onnxjit.compile(graph)
    ids = np.array([[101, 7592, 2088, 102]])
    vector = model(ids, np.ones_like(ids), np.zeros_like(ids))
    print(f"{model.outputs[0]}, of length {np.linalg.norm(vector):.3f}")


if __name__ == "__main__":
    main()
