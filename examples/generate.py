"""Text generation with a key-value cache. The model keeps it, and it grows in place.

`python3 tasks.py export-models` writes the model, from distilbert/distilgpt2.
"""

from pathlib import Path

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
    step = model.stateful()
    for _ in range(30):
        logits = step([unread])
        unread = [int(logits[0, -1].argmax())]
        text = text + unread
    print(tokenizer.decode(text))
    print(model.report())


if __name__ == "__main__":
    main()
