"""Fine-tune MiniLM with optax, so that it links questions to their answers, and save it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import onnxjit

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# Nothing in these tells which goes with which; the model has to learn it.
PAIRS = {
    "Who looks after billing?": "Ask the red team.",
    "Who looks after search?": "Ask the green team.",
    "Who looks after storage?": "Ask the blue team.",
    "Who looks after sign-in?": "Ask the yellow team.",
}


def main() -> tuple[dict, jax.Array]:
    model = onnxjit.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch([*PAIRS, *PAIRS.values()], padding=Padding())
    ids, mask = (
        np.array([getattr(e, part) for e in encodings]) for part in ("ids", "attention_mask")
    )
    batch = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def loss(params: dict) -> jax.Array:
        embeddings = (model.apply(params, **batch) * mask[..., None]).sum(1)
        questions, answers = jnp.split(embeddings / jnp.linalg.norm(embeddings, axis=1)[:, None], 2)
        scores, labels = 20 * questions @ answers.T, jnp.arange(len(PAIRS))
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    optimizer = optax.adam(2e-5)

    @jax.jit
    def step(params: dict, state: optax.OptState) -> tuple[dict, optax.OptState, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params, state = model.params, optimizer.init(model.params)
    for _ in range(6):
        params, state, value = step(params, state)
        print(f"loss {value:.3f}")
    model.save("tuned.onnx", params)
    return batch, model.apply(params, **batch)


if __name__ == "__main__":
    main()
