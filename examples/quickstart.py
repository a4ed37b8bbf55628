"""Rank sentences by their similarity to a question, with MiniLM compiled by onnxjit."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import onnxjit

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The soup needs a little more salt.",
    "A graph compiler speeds up deep learning models.",
    "She runs faster than anyone on the team.",
    "The brain is a network of billions of neurons.",
]


def main() -> None:
    model = onnxjit.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    encodings = tokenizer.encode_batch([QUESTION, *SENTENCES], padding=Padding())
    mask = np.array([encoding.attention_mask for encoding in encodings])
    states = model(
        input_ids=[encoding.ids for encoding in encodings],
        attention_mask=mask,
        token_type_ids=[encoding.type_ids for encoding in encodings],
    )

    # A sentence's embedding is the mean of its tokens' states, scaled to length 1.
    embeddings = (states * mask[:, :, None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    scores = embeddings[1:] @ embeddings[0]

    print(QUESTION)
    for index in np.argsort(-scores):
        print(f"{scores[index]:6.2f}  {SENTENCES[index]}")
    print(f"\nkernels: {model.report().kernels}")


if __name__ == "__main__":
    main()
