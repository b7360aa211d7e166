"""Quantize with another tool. Each tool's function lists its variants.

usage: peer.py TOOL VARIANT MODEL DATA.npz OUTPUT
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np

Feed = dict[str, np.ndarray]
LAYERS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
BLOCK_SIZE = 64
AWQ_SAMPLES = 8  # with no GPU, each one takes over a minute on SmolLM2
INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level

MODELOPT_VARIANTS = {
    "default": {"quantize_mode": "int8", "calibration_method": "entropy", "high_precision_dtype": "fp16"},
    # Attention and residuals stay float, as they do in onnxq.
    "weighted": {
        "quantize_mode": "int8",
        "calibration_method": "entropy",
        "high_precision_dtype": "fp32",
        "disable_mha_qdq": True,
        "op_types_to_quantize": ["Conv", "Gemm", "MatMul"],
    },
    "fp8": {"quantize_mode": "fp8", "high_precision_dtype": "fp16"},
    "fp8-fp32": {"quantize_mode": "fp8", "high_precision_dtype": "fp32"},
    "awq": {
        "quantize_mode": "int4",
        "calibration_method": "awq_clip",
        "high_precision_dtype": "fp16",
        "block_size": BLOCK_SIZE,
    },
}


def single_samples(arrays: Feed) -> list[Feed]:
    count = min(len(values) for values in arrays.values())
    return [{name: values[index : index + 1] for name, values in arrays.items()} for index in range(count)]


def onnxruntime(variant: str, model: str, data: str, output: str) -> None:
    """`max` and `percentile` keep TensorRT's rules. The other variants are for onnxruntime's own kernels.

    Those are `static`, `dynamic` and `int4`. `static-7bit` and `dynamic-7bit` have weights that cannot saturate a CPU
    without VNNI. `int4-fast` computes in INT8.
    """
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static

    kind, _, modifier = variant.partition("-")
    if kind == "int4":
        _onnxruntime_int4(model, output, accuracy_level=INT8_ARITHMETIC if modifier == "fast" else None)
        return
    settings = {"per_channel": True, "reduce_range": modifier == "7bit"}
    if kind == "dynamic":
        quantize_dynamic(model, output, **settings)
        return
    if kind == "static":
        settings["activation_type"] = QuantType.QUInt8
    else:
        settings["calibrate_method"] = CalibrationMethod.MinMax if kind == "max" else CalibrationMethod.Percentile
        settings["op_types_to_quantize"] = LAYERS
        settings["extra_options"] = {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": LAYERS,
        }
    samples = iter(single_samples(dict(np.load(data))))
    reader = SimpleNamespace(get_next=partial(next, samples, None))
    quantize_static(model, output, reader, **settings)


def _onnxruntime_int4(model: str, output: str, accuracy_level: int | None) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=BLOCK_SIZE, accuracy_level=accuracy_level)
    quantizer.process()
    quantizer.model.save_model_to_file(output)


def modelopt(variant: str, model: str, data: str, output: str) -> None:
    """The variant is a key of `MODELOPT_VARIANTS`."""
    from modelopt.onnx.quantization import quantize

    arrays = dict(np.load(data))
    if variant == "awq":
        arrays = {name: values[:AWQ_SAMPLES] for name, values in arrays.items()}
    shapes = []
    for name, values in arrays.items():
        one_sample = "x".join(map(str, (1, *values.shape[1:])))
        shapes.append(f"{name}:{one_sample}")
    quantize(
        model,
        output_path=output,
        calibration_data=arrays,
        calibration_shapes=",".join(shapes),
        calibration_eps=["cpu"],
        **MODELOPT_VARIANTS[variant],
    )


def nncf(variant: str, model: str, data: str, output: str) -> None:
    """Its one variant has the default settings, with the transformer preset for a model that has attention."""
    import nncf as tool
    import onnx

    source = onnx.load(model)
    samples = single_samples(dict(np.load(data)))
    has_attention = any(node.op_type == "Softmax" for node in source.graph.node)
    settings = {"model_type": tool.ModelType.TRANSFORMER} if has_attention else {}
    onnx.save(tool.quantize(source, tool.Dataset(samples), subset_size=len(samples), **settings), output)


if __name__ == "__main__":
    tools = {"onnxruntime": onnxruntime, "modelopt": modelopt, "nncf": nncf}
    tools[sys.argv[1]](*sys.argv[2:])
