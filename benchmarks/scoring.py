"""Scoring any tool's output with onnx and onnxruntime alone, so that onnxq is not its own judge."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node
from scipy.special import log_softmax

_BATCH = 8
_HALF = onnx.TensorProto.FLOAT16
_FULL = onnx.TensorProto.FLOAT
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ARRANGING = {"Cast", "Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_ROTATION_SHAPES = ([16, 16], [64, 64])
LANGUAGE_MODELS = {"smollm2", "smollm2-1.7b"}
# Coordinates in pixels are hundreds of times the size of scores, and would hide any error in them.
_SCORED_PARTS = {"yolox": np.s_[:, 4:]}


def score(folder: Path, model: Path, fused: bool = False, every: int = 1, split: str = "eval") -> dict[str, float]:
    """With `fused`, onnxruntime may use its integer kernels. Otherwise Q/DQ is computed as ONNX defines it."""
    compare = _next_tokens if folder.name in LANGUAGE_MODELS else _signal
    return compare(folder, model, fused, every, split) | layer_counts(model)


def outputs(folder: Path, model: Path, fused: bool, every: int, split: str = "eval") -> np.ndarray:
    """The first output on the evaluation set. One with a vector for each token is averaged over the real tokens."""
    arrays = _evaluation(folder, every, split)
    values = np.concatenate(list(_batches(session(model, fused), arrays, _BATCH)), dtype=np.float64)
    if values.ndim == 3 and "attention_mask" in arrays:
        mask = arrays["attention_mask"]
        return np.einsum("ntc,nt->nc", values, mask / mask.sum(1, keepdims=True))
    return values[_SCORED_PARTS.get(folder.name, ...)]


def session(model: Path, fused: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_quant_qdq", str(int(not fused)))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next session
    stored = onnx.load(model, load_external_data=False).graph.initializer
    if any(tensor.data_type == onnx.TensorProto.FLOAT8E4M3FN for tensor in stored):  # or it drops a Relu before a Q
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_rounded(model: Path, output: Path) -> None:
    """An FP16 model as FP32 ops, each followed by the rounding that onnxruntime's CPU provider would skip.

    Its last output is the largest magnitude in any of those tensors, which is infinite after an overflow.
    """
    proto = onnx.shape_inference.infer_shapes(onnx.load(model))
    graph = proto.graph
    halves = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == _HALF}
    for tensor in graph.initializer:
        if tensor.data_type == _HALF:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    nodes = []
    peaks = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name not in halves:
                continue
            node.output[index] = f"{name}/exact"
            if node.op_type == "Cast":
                node.attribute[0].i = _FULL
            nodes += [
                make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=_HALF),
                make_node("Cast", [f"{name}/half"], [name], to=_FULL),
                make_node("Abs", [name], [f"{name}/sizes"]),
                make_node("ReduceMax", [f"{name}/sizes"], [f"{name}/peak"], keepdims=0),
            ]
            peaks.append(f"{name}/peak")
    outputs = [*graph.output, onnx.helper.make_tensor_value_info("peak", _FULL, [])]
    nodes.append(make_node("Max", peaks, ["peak"]))
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, outputs, graph.initializer))
    onnx.save(proto, output)


def largest_half(folder: Path, rounded: Path, every: int) -> float:
    """The largest magnitude in the FP16 tensors of a model from `write_rounded`."""
    peaks = _batches(session(rounded, fused=False), _evaluation(folder, every), size=1, output=-1)
    return max(map(float, peaks))


def layer_counts(model: Path) -> dict[str, int]:
    """The weighted layers, and those of them that are quantized. A rotation that quantizing added is not a layer."""
    graph = onnx.load(model, load_external_data=False).graph
    constant = {"", *(tensor.name for tensor in graph.initializer)}
    quantized = set()
    rotations = {tensor.name for tensor in graph.initializer if _is_hadamard(tensor, model.parent)}
    for _ in range(2):  # some tools do not sort their nodes
        for node in graph.node:
            if constant.issuperset(node.input):
                constant.update(node.output)
            if node.op_type == "DequantizeLinear" or (node.op_type in _ARRANGING and node.input[0] in quantized):
                quantized.add(node.output[0])
            if node.op_type in _ARRANGING and node.input[0] in rotations:
                rotations.add(node.output[0])
    weights = constant - rotations
    layers = [node for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights]
    fused = sum(node.op_type == "MatMulNBits" for node in graph.node)
    return {
        "int8": sum(quantized.issuperset(node.input[:2]) for node in layers),
        "weights": fused + sum(node.input[1] in quantized for node in layers),
        "layers": fused + len(layers),
    }


def _signal(folder: Path, model: Path, fused: bool, every: int, split: str) -> dict[str, float]:
    """SQNR in dB and, where there are labels, both models' top-1 in percent."""
    want = _fp32_outputs(folder, every, split)
    got = outputs(folder, model, fused, every, split)
    figures = {"sqnr": float(20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want)))}
    if split == "eval" and (folder / "labels.npy").exists():
        labels = np.load(folder / "labels.npy")[::every]
        figures["top1"] = 100 * float(np.mean(got.argmax(-1) == labels))
        figures["fp32"] = 100 * float(np.mean(want.argmax(-1) == labels))
    return figures


def _next_tokens(folder: Path, model: Path, fused: bool, every: int, split: str) -> dict[str, float]:
    """The mean KL divergence from FP32 in millinats, and the percentage of positions with FP32's likeliest token.

    Logits are large, so the two models go through the passages side by side, one at a time.
    """
    arrays = _evaluation(folder, every, split)
    fp32_logits = _batches(session(folder / "model.onnx", fused=False), arrays, size=1)
    quantized_logits = _batches(session(model, fused), arrays, size=1)
    divergences = []
    matches = []
    for logits in zip(fp32_logits, quantized_logits, strict=True):
        want, got = (log_softmax(values.astype(np.float64), -1) for values in logits)
        divergences.append(np.einsum("ntv,ntv->nt", np.exp(want), want - got))
        matches.append(want.argmax(-1) == got.argmax(-1))
    return {"kl": 1000 * float(np.mean(divergences)), "agreement": 100 * float(np.mean(matches))}


def _evaluation(folder: Path, every: int, split: str = "eval") -> dict[str, np.ndarray]:
    return {name: values[::every] for name, values in np.load(folder / f"{split}.npz").items()}


def _batches(
    running: onnxruntime.InferenceSession, arrays: dict[str, np.ndarray], size: int, output: int = 0
) -> Iterator[np.ndarray]:
    """One output, for `size` samples at a time, or for one if the model's batch is fixed at that."""
    if any(one.shape[:1] == [1] for one in running.get_inputs()):
        size = 1
    for start in range(0, min(map(len, arrays.values())), size):
        yield running.run(None, {name: values[start : start + size] for name, values in arrays.items()})[output]


def _is_hadamard(tensor: onnx.TensorProto, folder: Path) -> bool:
    if list(tensor.dims) not in _ROTATION_SHAPES:
        return False
    magnitudes = np.abs(onnx.numpy_helper.to_array(tensor, str(folder)))
    return bool(0 < magnitudes.min() == magnitudes.max())


@cache
def _fp32_outputs(folder: Path, every: int, split: str) -> np.ndarray:
    return outputs(folder, folder / "model.onnx", fused=False, every=every, split=split)
