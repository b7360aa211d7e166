"""The first stages of `onnxq.quantize`, for the benchmarks that look between its later ones."""

from pathlib import Path

from onnxq.evaluation.criteria import Criteria
from onnxq.graph.load import load
from onnxq.options.recipe import Recipe, with_defaults
from onnxq.pipeline.data_split import DataSplit, split_data
from onnxq.pipeline.preparation import PreparedModel, prepare_verified
from onnxq.runtime.executor import Executor


def first_stages(folder: Path, **options: object) -> tuple[PreparedModel, DataSplit]:
    source, recipe = load(folder / "model.onnx"), with_defaults(Recipe(**options))
    criteria = Criteria(output_mask=recipe.output_mask)
    split = split_data(source, recipe, folder / "calib.npz", None, criteria, Executor(), searching=True)
    return prepare_verified(source, recipe, split.first), split
