"""Run a model that has an operator of its own, by writing that operator in JAX."""

import jax.numpy as jnp
import numpy as np
import onnx

import onnxjit

MODEL = """
<ir_version: 10, opset_import: ["" : 18, "audio" : 1]>
compand (float[n] wave) => (float[n] level) {
    squeezed = audio.MuLaw<mu = 255.0>(wave)
    level = Abs(squeezed)
}
"""


def mu_law(wave, *, mu):
    return jnp.sign(wave) * jnp.log1p(mu * jnp.abs(wave)) / np.log1p(mu).item()


def main() -> None:
    model = onnxjit.compile(onnx.parser.parse_model(MODEL), ops={"audio::MuLaw": mu_law})
    print(model([-1.0, 0.0, 0.1]))


if __name__ == "__main__":
    main()
