"""Operators for which the standard's definition is as fast and accurate as a direct rule."""

from ..functions import standard_function

standard_function("CausalConvWithState")
standard_function("CenterCropPad", static="shape")
standard_function("GeGLU")
standard_function("GroupedMatMul")
standard_function("LinearAttention")
standard_function("LogCumSumExp")
standard_function("MeanVarianceNormalization")
standard_function("NegativeLogLikelihoodLoss")
standard_function("Pack")
standard_function("SoftmaxCrossEntropyLoss")
standard_function("SwiGLU")
standard_function("Unpack", static="count")
