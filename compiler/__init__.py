"""The IR, and the way from ONNX into it and back."""

from .write import forms as forms
