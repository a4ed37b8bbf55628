"""The pixels that an image classifier's choice depends on, by jax.grad, as saliency.png.

    python examples/saliency.py CLASSIFIER.onnx PHOTO

The classifier takes 224 x 224 images with ImageNet's usual scaling, channels first.
"""

import sys

import jax
import numpy as np
from PIL import Image, ImageFilter, ImageOps

import onnxjit

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def main(classifier: str, photo: str) -> None:
    model = onnxjit.compile(classifier)
    image = ImageOps.fit(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"), (224, 224))

    def best_score(pixels: jax.Array) -> jax.Array:
        return model(((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]).max()

    slopes = np.abs(jax.jit(jax.grad(best_score))(np.asarray(image, np.float32))).max(axis=2)
    heat = Image.fromarray(np.uint8(255 * slopes / slopes.max())).filter(
        ImageFilter.GaussianBlur(2)
    )
    both = Image.new("RGB", (448, 224))
    both.paste(image)
    both.paste(ImageOps.colorize(ImageOps.autocontrast(heat), "black", "yellow", "red"), (224, 0))
    both.save("saliency.png")
    print("wrote saliency.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
