"""The exceptions that onnxjit raises on purpose."""


class Error(Exception):
    """Base of every onnxjit error."""


class ModelError(Error):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(Error):
    """The model may well be valid, but onnxjit cannot run or write it correctly."""


class InputError(Error):
    """An argument does not fit the model."""


class DeviceError(Error):
    """The requested device is not available."""
