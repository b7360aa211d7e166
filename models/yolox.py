"""The YOLOX that ddddocr uses to find characters, made to give boxes and scores in one tensor."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from corpus import CALIBRATION_PHOTOS, EVALUATION_PHOTOS, RAW, Corpus, planes
from saving import Feed, copy_from_package, save_photo_draws, save_samples

_SIDE = 416
_STRIDES = (8, 16, 32)
_DECODING = """
decoding (float[1, {boxes}, 6] output) => (float[1, 5, {boxes}] detections) {{
    fields = Transpose<perm = [0, 2, 1]>(output)
    offsets, log_sizes, objectness, likeness = Split<axis = 1, split = [2, 2, 1, 1]>(fields)
    centres_in_cells = Add(offsets, corners)
    centres = Mul(centres_in_cells, strides)
    sizes_in_cells = Exp(log_sizes)
    sizes = Mul(sizes_in_cells, strides)
    scores = Mul(objectness, likeness)
    detections = Concat<axis = 1>(centres, sizes, scores)
}}
"""


def yolox(corpus: Corpus, folder: Path) -> None:
    copy_from_package(folder, "ddddocr", "common_det.onnx")
    model = onnx.load(folder / "model.onnx")
    _append_decoding(model.graph)
    onnx.save(model, folder / "model.onnx")

    def feed_of(labels: Sequence[int]) -> Feed:
        return {"images": planes([corpus.scattered_letters(label, _SIDE) for label in labels], RAW, bgr=True)}

    save_samples(folder, feed_of(CALIBRATION_PHOTOS[::2]), feed_of(EVALUATION_PHOTOS[::18]))
    save_photo_draws(folder, feed_of, 7, draw_step=2)


def _append_decoding(graph: onnx.GraphProto) -> None:
    """The output's rows become x, y, width and height in pixels, and then the score. Each box is a column."""
    grids = [np.indices((_SIDE // stride,) * 2, np.float32)[::-1].reshape(2, -1) for stride in _STRIDES]
    strides = np.repeat(np.float32(_STRIDES), [grid.shape[1] for grid in grids])
    for name, values in (("corners", np.hstack(grids)), ("strides", strides)):
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    decoding = onnx.parser.parse_graph(_DECODING.format(boxes=len(strides)))
    for node in decoding.node:
        node.name = f"decoding/{node.output[0]}"
    graph.node.extend(decoding.node)
    graph.output[0].CopyFrom(decoding.output[0])
