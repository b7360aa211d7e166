"""`onnxq.table` and `onnxq.strip`: the two halves of a Q/DQ model."""

import os
from pathlib import Path
from typing import Any

import onnx

from onnxq.api.arguments import open_model, read_scales
from onnxq.errors import Error
from onnxq.files import PathLike, bytes_writer, file_path, require_writable, write_together
from onnxq.graph.ir import Model
from onnxq.graph.load import ModelSource
from onnxq.graph.save import model_writers
from onnxq.graph.to_proto import to_proto
from onnxq.passes.existing import existing_rows
from onnxq.passes.prepare import for_inspection
from onnxq.passes.strip import strip_quantizers
from onnxq.storage.exports import export_table, is_flatbuffer
from onnxq.storage.metadata import read_metadata
from onnxq.storage.table import Table

_TEXT_STARTS = (b"{", b"TRT-")


def table(source: ModelSource | dict[str, Any], output: PathLike | None = None, format: str = "json") -> dict[str, Any]:
    """The scale table of any Q/DQ model, of a table file or of a TensorRT calibration cache.

    With `output`, it is also written as "json", "csv", "tensorrt-cache" or "ort-flatbuffer".
    """
    read = [Path(source)] if isinstance(source, str | os.PathLike) else []
    if isinstance(source, dict) or (read and (_is_text(read[0]) or is_flatbuffer(read[0]))):
        found = read_scales(source)  # type: ignore[arg-type]
    else:
        found, read = _from_model(source)
    if output is not None:
        require_writable([file_path(output)], read)
        write_together({Path(output): bytes_writer(export_table(found, format))})
    return found.to_json()


def strip(model: ModelSource, output: PathLike | None = None) -> onnx.ModelProto:
    """The FP32 model that is left without the Q/DQ nodes. With `output`, it is also written there."""
    return to_proto(write_stripped(model, output))


def write_stripped(model: ModelSource, output: PathLike | None) -> Model:
    """`strip`, without making a ModelProto, which cannot hold over 2 GB."""
    stripped = strip_quantizers(open_model(model))
    if output is not None:
        writers = model_writers(stripped, file_path(output))
        require_writable(writers, stripped.files)
        write_together(writers)
    return stripped


def _is_text(path: Path) -> bool:
    if path.suffix.lower() in (".json", ".cache", ".txt") or not path.is_file():
        return path.suffix.lower() != ".onnx"
    with path.open("rb") as file:
        return file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().upper().startswith(_TEXT_STARTS)


def _from_model(source: ModelSource) -> tuple[Table, list[Path]]:
    model = for_inspection(open_model(source))
    rows = existing_rows(model)
    metadata = read_metadata(model)
    if not rows:
        raise Error(f"{model.label}: got a model with no Q/DQ scales, expected a quantized one. Run `onnxq quantize`")
    recipe = {"target": metadata["target"]} if "target" in metadata else {}
    return Table(rows, recipe, [], metadata.get("float"), model.label, bool(metadata.get("rewritten"))), model.files
