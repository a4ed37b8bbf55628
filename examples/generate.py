"""Text generation with a key-value cache. The cache grows with every token, and onnxjit pads it.

`python3 tasks.py export-models` writes the model, from distilbert/distilgpt2.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxjit

MODEL = Path(__file__).parents[1] / "build/models/distilgpt2.onnx"
PROMPT = "The best way to learn a new language is"


def main() -> None:
    model = onnxjit.compile(MODEL)
    vocabulary = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary).compile()

    text = unread = tokenizer.encode(PROMPT).ids
    cache = [np.zeros((1, 12, 0, 64), np.float32) for _ in model.inputs[1:]]
    for _ in range(30):
        logits, *cache = model([unread], *cache)
        unread = [int(logits[0, -1].argmax())]
        text = text + unread
    print(tokenizer.decode(text))
    print(model.report())


if __name__ == "__main__":
    main()
