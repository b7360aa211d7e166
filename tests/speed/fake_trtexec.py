"""A stand-in for trtexec that runs models in onnxruntime. It keeps to the flags and files of the version it is given.

usage: fake_trtexec.py VERSION LOG FLAGS...
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

COMMON = {"onnx", "saveEngine", "skipInference", "minShapes", "optShapes", "maxShapes", "loadEngine", "shapes"}
COMMON |= {"loadInputs", "exportTimes", "exportOutput", "warmUp", "duration", "help"}
WEAK = {"fp16", "int8", "precisionConstraints", "layerPrecisions", "layerOutputTypes"}
OLD_TIMING = {"useCudaGraph", "useSpinWait"}
FLAGS = {
    "8601": COMMON | WEAK | OLD_TIMING,
    "100300": COMMON | WEAK | OLD_TIMING | {"stronglyTyped"},
    "110100": COMMON | {"stronglyTyped"},
}
STAMP = "[01/01/2026-00:00:00] [E]"
UNPARSABLE = f"""[TRT] ModelImporter.cpp:772: --- Begin node ---
{STAMP} [TRT] ModelImporter.cpp:773: input: "x"
{'input: "more"' * 60}
{STAMP} [TRT] ModelImporter.cpp:777: ERROR: importers.cpp:1197 In function parse:
[6] Assertion failed: the real reason
{STAMP} Failed to parse onnx file"""


def fail(message):
    sys.exit(f"{STAMP} {message}")


def entries(spec):
    return {name.strip("'"): text for name, text in (one.rsplit(":", 1) for one in spec.split(",") if one)}


def fed(one, flags, version):
    """An input's values, as the engine gets them."""
    dtype = np.dtype({"tensor(float)": "float32", "tensor(double)": "float64"}.get(one.type, one.type[7:-1]))
    given = entries(flags.get("shapes", "")).get(one.name)
    numbers = given and [int(number) for number in given.split("x")]
    if one.name not in entries(flags["loadInputs"]):  # it sets a shape
        if dtype == np.int64 and version == "100300":
            fail("[TRT] the shape values are int32, and were read as int64")
        return np.array(numbers, dtype).reshape(one.shape)
    narrowed = {"float64": np.float32} | ({"int64": np.int32} if version == "8601" else {})
    stored = np.fromfile(entries(flags["loadInputs"])[one.name], narrowed.get(dtype.name, dtype))
    return stored.astype(dtype).reshape(numbers or one.shape)


def printed(name, values, version):
    """An output's entry. The data decides the shape of one that is named "found"."""
    dimensions, note = "x".join(map(str, values.shape)), ""
    if values.dtype == np.uint8 and version != "110100":
        numbers = ", ".join(map(chr, values.ravel()))
    else:
        numbers = ", ".join(f"{x:.6g}" for x in values.ravel())
    if name == "found" and version == "110100":
        dimensions, note = "2x-1", f"Final shape is {dimensions} reported by the output allocator.\n"
    elif name == "found":
        dimensions, numbers = "2x-1", ""
    return f'{{ "name" : "{name}"\n  , "dimensions" : "{dimensions}"\n  , "values" : [ {note}{numbers} ]\n  }}\n'


def run(flags, version):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    content = Path(flags["loadEngine"]).read_bytes()
    session = onnxruntime.InferenceSession(content, options)
    feed = {one.name: fed(one, flags, version) for one in session.get_inputs()}
    is_quantized, rows = b"QuantizeLinear" in content, []
    for one, values in zip(session.get_outputs(), session.run(None, feed), strict=True):
        if is_quantized and one.name == "overflows":
            values[0] = np.inf
        rows.append(printed(one.name, values, version))
    Path(flags["exportOutput"]).write_bytes(f"[\n{', '.join(rows)}]\n".encode("latin-1"))
    launching = 0 if version == "110100" or flags.keys() >= OLD_TIMING else 5
    times = [{"computeMs": launching + taken * (1 if is_quantized else 1.5), "latencyMs": 9} for taken in (2, 2, 50)]
    Path(flags["exportTimes"]).write_text(json.dumps(times))


def main(version, log, *words):
    print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] # trtexec")
    flags = {name: text for name, _, text in (word.removeprefix("--").partition("=") for word in words)}
    if unknown := flags.keys() - FLAGS.get(version, COMMON):
        fail(f"Unknown option: {unknown}")
    if "onnx" in flags:
        if b"unbuildable" in Path(flags["onnx"]).read_bytes():
            fail("[TRT] Error Code 10: Could not find any implementation for node unbuildable")
        if b"unparsable" in Path(flags["onnx"]).read_bytes():
            fail(UNPARSABLE)
        shutil.copy(flags["onnx"], flags["saveEngine"])
        shutil.copy(flags["onnx"], Path(log, flags["saveEngine"]).with_suffix(".onnx"))
        Path(log, flags["saveEngine"]).with_suffix(".json").write_text(json.dumps(flags))
    elif "loadEngine" in flags:
        run(flags, version)


if __name__ == "__main__":
    main(*sys.argv[1:])
