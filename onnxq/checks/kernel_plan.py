"""Reading TensorRT-RTX's kernel plan out of its log: the type that each layer runs in, and which attention is fused."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from onnxq.graph.attention import attention_of
from onnxq.graph.ir import Model, Node
from onnxq.graph.layers import LAYER_OPS
from onnxq.graph.quantizers import layer_encoding
from onnxq.results.findings import Finding, KernelPlan, warning

_MATRIX_KERNELS = ("gemm", "correlation", "deconv", "runtime_fusion")
_FLOAT_TYPES = {"Half": "fp16", "Float": "fp32", "BFloat16": "bf16"}
_ROW = re.compile(
    r"^Name: (?P<name>.*?), LayerType: (?P<kind>\w+),"
    r"(?P<operands>.*?Datatype: (?!Bool)(?P<dtype>\w+).*?)"
    r"Metadata: ?(?P<metadata>.*)$",
    re.MULTILINE,
)
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)")


@dataclass(frozen=True)
class _Kernel:
    role: str
    """"matrix", "attention" or "other"."""
    dtype: str
    """The type of its first operand that is no mask, or "int4" if its weight is INT4."""
    nodes: list[str]
    """The names of the ONNX nodes that it runs."""


def read_plan(log: str, model: Model, gpu: str) -> tuple[KernelPlan | None, list[Finding]]:
    """The plan, and a warning for each layer that runs worse than the file asks, or one that the log has no plan."""
    kernels = [_kernel(row) for row in _ROW.finditer(log)]
    layers = [node for node in model.nodes() if node.kind in (*LAYER_OPS, "Attention")]
    found = _kernels_of(layers, kernels)
    if not kernels or (layers and not found):
        message = "it builds, but the kernel plan could not be read from this TensorRT-RTX's log"
        return None, [warning("kernel-plan", None, message, "onnxq reads that of version 1.7")]
    matrix = dict(Counter(kernel.dtype for kernel in kernels if kernel.role == "matrix"))
    attention = dict(Counter(kernel.dtype for kernel in kernels if kernel.role == "attention"))
    types = {node.name: found[node].dtype if node in found else None for node in layers}
    unfused = [node.name for node, kernel in found.items() if _starts_attention(node) and kernel.role != "attention"]
    plan = KernelPlan(gpu, len(kernels), matrix, attention, types, unfused)
    return plan, list(_findings(found, unfused, gpu))


def _kernel(row: re.Match[str]) -> _Kernel:
    if row["kind"] in _MATRIX_KERNELS:  # these are named after a node, so their names say nothing
        role = "matrix"
    elif "mha" in row["name"].lower():
        role = "attention"
    else:
        role = "other"
    dtype = _FLOAT_TYPES.get(row["dtype"], row["dtype"].lower())
    if "Datatype: Int4" in row["operands"]:
        dtype = "int4"
    return _Kernel(role, dtype, _NODE.findall(row["metadata"]))


def _kernels_of(layers: list[Node], kernels: list[_Kernel]) -> dict[Node, _Kernel]:
    """The kernel that runs each layer, where the log names one."""
    by_name: dict[str, _Kernel] = {}
    # A layer's bias may run in another kernel, so matrix and attention kernels come last, and win.
    for kernel in sorted(kernels, key=lambda kernel: kernel.role != "other"):
        by_name |= dict.fromkeys(kernel.nodes, kernel)
    found = {}
    for node in layers:
        parsers_name = f"node_of_{node.outputs[0].name}"  # for a node that has no name in the file
        match = by_name.get(node.name) or by_name.get(parsers_name)
        if match is not None:
            found[node] = match
    return found


def _starts_attention(node: Node) -> bool:
    if node.kind == "Attention":
        return True
    attention = attention_of(node)
    return attention is not None and node is attention.scores


def _findings(kernels: dict[Node, _Kernel], unfused: list[str], gpu: str) -> Iterator[Finding]:
    for node, kernel in kernels.items():
        is_quantized = layer_encoding(node) is not None
        if is_quantized and kernel.dtype in _FLOAT_TYPES.values():
            fix = "Its quantizers only cost time and accuracy there: leave it in float with --exclude"
            yield warning("runs-in-float", node, f"it is quantized, and runs in {kernel.dtype} on {gpu}", fix)
        if node.name in unfused:
            if is_quantized:
                fix = "Leave both of its products in float with --exclude"
            else:
                fix = "The fused kernel takes FP16, with heads of over 8"
            yield warning("unfused-attention", node, f"this attention has no fused kernel on {gpu}", fix)
