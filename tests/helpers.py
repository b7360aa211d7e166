"""Running and reading models with onnx and onnxruntime alone, so that the checks are independent of onnxq."""

import numpy as np
import onnx
import onnxruntime as ort
from click.testing import CliRunner
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxq
from onnxq.cli import main

PLAIN = {"method": "max", "remainder": "fp32"}


def session(model, exact=True, **settings):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # the other cores run other tests
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_quant_qdq", str(int(exact)))
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    if exact and any(x.data_type == onnx.TensorProto.FLOAT8E4M3FN for x in proto.graph.initializer):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # its rewrites misread FP8
    for name, setting in settings.items():
        setattr(options, name, setting)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feed, **settings):
    return session(model, **settings).run(None, feed if isinstance(feed, dict) else {"x": feed})


def inner_values(model, feed, names):
    tapped = onnx.ModelProto.FromString(model.SerializeToString())
    del tapped.graph.output[:]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, run(tapped, feed), strict=True))


def sqnr(want, got):
    want, got = np.asarray(want, float), np.asarray(got, float)
    assert want.shape == got.shape
    return 10 * np.log10(np.square(want).sum() / max(np.square(want - got).sum(), 1e-300))


def spread_db(want, got):
    """SQNR as onnxq gives it: the variance over the samples, which run along axis 0, against the squared error."""
    want, got = np.asarray(want, float), np.asarray(got, float)
    assert want.shape == got.shape
    with np.errstate(divide="ignore"):
        return 10 * np.log10(want.var(0, ddof=1).mean() / np.nan_to_num(np.square(want - got).mean(), nan=np.inf))


def run_rounding(model, feed):
    """By ONNX's reference evaluator, which rounds every FP16 result."""
    model = model.model if isinstance(model, onnxq.Quantized) else model
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed if isinstance(feed, dict) else {"x": feed})


def true_db(source, other, feed):
    """What onnxq should say of the worst output."""
    return min(spread_db(*pair) for pair in zip(run(source, feed), run_rounding(other, feed), strict=True))


def error_db(source, other, feed):
    """Of the worst output."""
    other = other.model if isinstance(other, onnxq.Quantized) else other
    return min(sqnr(want, got) for want, got in zip(run(source, feed), run(other, feed), strict=True))


def quantize(model, data=None, **options):
    """Options are the recipe's or the function's. The result must be a valid model that passes `check`."""
    recipe = {key: options.pop(key) for key in list(options) if key in onnxq.Recipe.__dataclass_fields__}
    result = onnxq.quantize(model, data, onnxq.Recipe(**recipe), **options)
    if all(output.type.tensor_type.HasField("shape") for output in result.model.graph.output):
        onnx.checker.check_model(result.model, full_check=True)
    assert onnxq.check(result.model).passed
    return result


def rows(result, kind="activation"):
    table = result.table if isinstance(result, onnxq.Quantized) else result
    return {row["name"]: row for row in table["tensors"] if row["kind"] == kind}


def scales(result, kind="activation"):
    return {name: row["scale"] for name, row in rows(result, kind).items()}


def float_layers(result):
    layers = result.summary.layers if isinstance(result, onnxq.Quantized) else result.layers
    return {layer.name: layer.float_reason for layer in layers if layer.float_reason}


def layer_formats(result):
    layers = result.summary.layers if isinstance(result, onnxq.Quantized) else result.layers
    return {layer.name: layer.format for layer in layers}


def reference_op(op, *operands, **attrs):
    """One op, as ONNX's reference evaluator computes it."""
    names = [f"x{index}" for index in range(len(operands))]
    evaluator = ReferenceEvaluator(onnx.helper.make_node(op, names, ["y"], **attrs), opsets={"": 21})
    return evaluator.run(None, dict(zip(names, operands, strict=True)))[0]


def all_nodes(graph):
    graph = getattr(graph, "graph", graph)
    return [one for node in graph.node for one in (node, *(y for x in node.attribute for y in all_nodes(x.g)))]


def ops(model):
    return [node.op_type for node in all_nodes(model)]


def makers(model, node_name):
    """The op that makes each input of a node, or None for a constant or a graph input."""
    made = {output: node.op_type for node in all_nodes(model) for output in node.output}
    return [made.get(name) for name in named(model, node_name).input]


def named(model, name):
    return next(node for node in all_nodes(model) if node.name == name)


def constants(model):
    return {stored.name: numpy_helper.to_array(stored) for stored in model.graph.initializer}


def with_constants(model, change):
    """A copy in which `change` has mapped each constant's name and values to new values."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for stored in copy.graph.initializer:
        values = numpy_helper.to_array(stored)
        stored.CopyFrom(numpy_helper.from_array(np.asarray(change(stored.name, values), values.dtype), stored.name))
    return copy


def cli(*arguments, status=0):
    """A string with spaces is several arguments."""
    words = [word for one in arguments for word in (one.split() if isinstance(one, str) else [str(one)])]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status == 2 else result.output


def optimized_ops(model, folder):
    """The ops that a plain session really runs."""
    session(model, exact=False, optimized_model_filepath=str(folder / "optimized.onnx"))
    return ops(onnx.load(folder / "optimized.onnx"))
