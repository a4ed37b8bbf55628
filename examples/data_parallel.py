"""Embed sentences with MiniLM, with the batch split over all the devices."""

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import onnxjit

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [f"The train leaves from platform {number}." for number in range(1, 11)]


def main() -> None:
    # Without accelerators, four virtual devices stand in.
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    model = onnxjit.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), mesh=mesh)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(SENTENCES, padding=Padding())
    ids, mask = (
        np.array([getattr(e, part) for e in encodings]) for part in ("ids", "attention_mask")
    )
    states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    embeddings = (states * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
    print(f"{len(embeddings)} embeddings of {embeddings.shape[1]} numbers")
    print(model.report())


if __name__ == "__main__":
    main()
