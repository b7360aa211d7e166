"""The ops that may become FP16, by kind."""

from onnxq.graph.layers import AVERAGE_POOLS, LAYER_OPS, MOVING_OPS, QUANTIZER_OPS

_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Erf")
_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "GlobalMaxPool", *AVERAGE_POOLS)

ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Min", "Max", "Clip")
NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Batch", "Layer", "Instance", "Group", "RMS"))
HALF_OPS = {
    *LAYER_OPS,
    *QUANTIZER_OPS,
    *MOVING_OPS,
    *ARITHMETIC_OPS,
    *_ACTIVATIONS,
    *NORMALIZATIONS,
    *_REDUCTIONS,
    "Softmax",
    "Resize",
}
