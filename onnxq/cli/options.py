"""Groups of options that several commands share, and the API's objects that they stand for."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from onnxq.data.file_kinds import holds_text
from onnxq.data.options import PREPROCESSING, Data
from onnxq.errors import Error
from onnxq.evaluation.task_names import TASK_NAMES
from onnxq.files import file_path, require_writable
from onnxq.options.recipe import Recipe
from onnxq.options.validation import KL_VARIANTS, METHODS, PREFERENCES, REFINEMENTS, WEIGHT_SCALES
from onnxq.targets import TARGETS
from onnxq.targets.formats import FORMATS

Options = dict[str, Any]
Decorator = Callable[[Callable[..., None]], Callable[..., None]]
FILE = click.Path(path_type=Path, readable=False)


class _Output(click.Path):
    """The path of a file to write."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return file_path(value)


OUTPUT = _Output()


class Numbers(click.ParamType):  # type: ignore[type-arg]
    """An option of one or more numbers, such as 0.5, or 0.485,0.456,0.406, or 480x640."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind = kind
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        try:
            return tuple(self._kind(part) for part in re.split(r"\s*[,x]\s*|\s+", value.strip()))
        except ValueError:
            self.fail(f"got {value!r}, expected {self.name}", param, ctx)


def _group(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


dim_option = click.option(
    "--dim", metavar="NAME=N|MIN:MAX", multiple=True, help="A symbolic dimension, for state and builds. Repeatable."
)
data_options = _group(
    click.option("--data", metavar="PATH", help=".npy, .npz, .txt, .csv, .tsv, .json(l), .py[:function], or a folder."),
    click.option("--max-samples", type=int, metavar="N", help="Use only the first N samples."),
    click.option("--batch-size", type=int, metavar="N", help="Samples in one run, where the batch is dynamic. [1]"),
    click.option("--preprocess", type=click.Choice(PREPROCESSING), help="How images are fitted and normalized."),
    click.option("--size", type=Numbers(int, "SIDE|HxW"), help="Image size, where the model fixes none."),
    click.option("--mean", type=Numbers(float, "M|R,G,B"), help="Taken from images, in units of 0 to 1."),
    click.option("--std", type=Numbers(float, "S|R,G,B"), help="Images are then divided by it."),
    click.option("--bgr", is_flag=True, help="Give images to the model as BGR."),
    click.option("--preprocessor", type=FILE, help="A preprocessor_config.json, for images or clips."),
    click.option("--tokenizer", type=FILE, help="A tokenizer.json, for a file of texts."),
    click.option("--column", metavar="NAME", multiple=True, help="The column of texts. Twice, it gives pairs."),
    click.option("--max-tokens", type=int, metavar="N", help="Longer texts are cut. [the model's limit, or 512]"),
    click.option("--state", metavar="INPUT=OUTPUT", multiple=True, help="That output feeds the next step. Repeatable."),
    dim_option,
    click.option("--provider", metavar="NAME", help="The onnxruntime provider that runs the model. [CPU]"),
    click.option("--op-library", type=FILE, multiple=True, help="A library of custom ops. Repeatable."),
    click.option("--scheduler", metavar="ADDRESS|local", help="A Dask cluster to calibrate and rank layers on."),
)
recipe_options = _group(
    click.option("--recipe", type=FILE, help="These options as TOML, with overrides. Flags win over it."),
    click.option("--target", type=click.Choice(list(TARGETS)), help="What will run the model. [tensorrt]"),
    click.option("--format", type=click.Choice(FORMATS), help="What the layers run in. int4 is weights only. [int8]"),
    click.option("--block-size", type=int, metavar="N", help="For --format int4: 16, 32, 64 or 128. [64]"),
    click.option("--method", type=click.Choice(METHODS), help="How activation ranges are chosen. [auto]"),
    click.option("--percentile", type=float, help="For --method percentile. [99.99]"),
    click.option("--kl-variant", type=click.Choice(KL_VARIANTS), help="For --method kl. [tensorrt]"),
    click.option("--global-scale", type=float, help="Every activation's range under --method global. [8]"),
    click.option("--refine", type=click.Choice(REFINEMENTS), help="[full with data and --method auto, else none]"),
    click.option("--static-scales", is_flag=True, default=None, help="Use no per-token scales."),
    click.option("--max-float", type=float, metavar="PERCENT", help="Of multiply-adds, to mend a poor result. [5]"),
    click.option("--remainder", type=click.Choice(["fp16", "fp32"]), help="For all else. [fp16 for tensorrt]"),
    click.option("--weights", type=click.Choice(["int8", "pair"]), help="Stored as int8, or as float with Q and DQ."),
    click.option("--weight-scale", type=click.Choice(WEIGHT_SCALES), help="How weight ranges are chosen. [max]"),
    click.option("--refresh-weight-scales", is_flag=True, default=None, help="With --scales: freeze only activations."),
    click.option("--per-tensor-weights", is_flag=True, default=None, help="One scale for a whole weight."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Leave these nodes in float. Repeatable."),
    click.option("--include", metavar="GLOB", multiple=True, help="Quantize these against the rules. Repeatable."),
    click.option("--exclude-op", metavar="TYPE", multiple=True, help="Leave this op in float. Repeatable."),
    click.option("--quantize-tensor", metavar="NAME", multiple=True, help="Put a pair on this tensor. Repeatable."),
    click.option("--all-tensors", is_flag=True, default=None, help="List every activation in the scale table."),
    click.option("--asymmetric", is_flag=True, default=None, help="Use zero points. For --target onnxruntime."),
    click.option("--full-range-weights", is_flag=True, default=None, help="For onnxruntime on VNNI, AMX or ARM CPUs."),
    click.option(
        "--prefer", type=click.Choice(PREFERENCES), help="For onnxruntime. [speed; accuracy for text to text]"
    ),
    click.option("--max-batch", type=int, metavar="N", help="The largest batch for TensorRT to build for."),
    click.option("--weight-bits", type=int, metavar="N", help="From 2 to 8. [8]"),
    click.option("--activation-bits", type=int, metavar="N", help="From 2 to 8. [8]"),
)
judging_options = _group(
    click.option("--task", type=click.Choice(TASK_NAMES), help="What the outputs mean, for a score. [auto]"),
    click.option("--metric", metavar="SCRIPT.py[:NAME]", help="Your own score: a function of both models' outputs."),
    click.option("--judge-output", metavar="NAME", multiple=True, help="Only these outputs count. Repeatable."),
    click.option("--eval-data", metavar="PATH", help="Samples to judge on, read as --data is."),
    click.option("--labels", type=FILE, help="Class indices or one-hot rows, as .npy, .npz or text."),
    click.option("--output-mask", metavar="INPUT", help="Output positions where this input is 0 do not count."),
)
gate_options = _group(
    click.option("--min-score", type=float, metavar="PERCENT", help="Of the task's score."),
    click.option("--min-metric", type=float, metavar="X", help="Of your own metric. Needs --metric."),
    click.option("--min-sqnr", type=float, metavar="DB", help="Of the worst output or part."),
    click.option("--min-agreement", type=float, metavar="PERCENT", help="Of the argmax with FP32's."),
    click.option("--max-drop", type=float, metavar="POINTS", help="Of top-1 accuracy. Needs --labels."),
)
verdict_option = click.option(
    "--min-verdict",
    type=click.Choice(["good", "doubtful", "bad"]),
    help="A lower verdict gives exit status 1. [doubtful, or none with a gate]",
)
json_option = click.option("--json", "json_path", type=OUTPUT, help="Also write the result as JSON.")
html_option = click.option("--html", "html_path", type=OUTPUT, help="Also write a report, as one offline file.")
stats_option = click.option("--stats", type=FILE, help="Statistics from `onnxq calibrate`, instead of calibrating.")
RUNNING = ("provider", "op_library", "scheduler")
_TEXT_OPTIONS = ("tokenizer", "column", "max_tokens")
GATES = ("min_score", "min_metric", "min_sqnr", "min_agreement", "max_drop")


def data_of(options: Options, key: str = "data") -> Data | None:
    """The samples that `--data` or `--eval-data` names, with the options for reading them.

    --max-samples is about --data alone, and options for images or text are about whichever of the two holds those.
    """
    source = options.get(key)
    if source is None:
        return None
    reading = {field.name: options[field.name] for field in fields(Data) if field.name != "source"}
    if key != "data" and options.get("data") is not None:
        reading["max_samples"] = None
        if not Path(source).is_dir():
            reading = picked(reading, "batch_size", "state", "dim", *_TEXT_OPTIONS)
    both = [Path(options[name]) for name in ("data", "eval_data") if options.get(name) is not None]
    if not holds_text(Path(source)) and any(map(holds_text, both)):
        reading = {name: value for name, value in reading.items() if name not in _TEXT_OPTIONS}
    elif not _has_columns(Path(source)) and any(map(_has_columns, both)):
        del reading["column"]
    return Data(source, **reading)


def _has_columns(path: Path) -> bool:
    return holds_text(path) and path.suffix.lower() != ".txt"


def required_data(options: Options, key: str = "data") -> Data:
    """`data_of`, for a command that cannot do without samples."""
    if (data := data_of(options, key)) is None:
        raise Error("got no samples, expected some to run the model on. Give --data")
    return data


def recipe_of(options: Options) -> Recipe:
    """The recipe file's settings, with the flags on top."""
    given = {field.name: options.get(field.name) for field in fields(Recipe)}
    flags = {name: value for name, value in given.items() if value not in (None, ())}
    return Recipe(**flags) if options["recipe"] is None else Recipe.load(options["recipe"], **flags)


def picked(options: Options, *names: str) -> Options:
    """The options with these names."""
    return {name: options[name] for name in names}


def require_outputs(options: Options, outputs: Iterable[Path | None], *models: Path) -> None:
    """Refuse outputs that cannot be written or that would replace an input, before the work is done."""
    paths = [path for path in outputs if path is not None]
    require_writable(paths, [])
    if any(path.exists() for path in paths):
        require_writable(paths, _files_read(options, models))


def _files_read(options: Options, models: Sequence[Path]) -> list[Path]:
    from onnxq.data.sources import open_source
    from onnxq.evaluation.user_metric import script_of
    from onnxq.graph.load import model_files

    folders = [model for model in models if model.is_dir()]
    named = [options.get(key) for key in ("labels", "stats", "scales", "recipe")]
    files = [path for path in (*named, *options.get("op_library", ())) if path is not None]
    if options.get("metric"):
        script, _ = script_of(options["metric"])
        files.append(script)
    for data in filter(None, (data_of(options, key) for key in ("data", "eval_data"))):
        if data.tokenizer is not None:
            files += [Path(data.source), Path(data.tokenizer)]
        elif folders:  # only their settings say how the data is read
            files += _files_at(Path(data.source))
        else:
            files += open_source(data, [], files).files
    files += [path for folder in folders for path in _files_at(folder)]
    return files + [path for model in models if model not in folders for path in model_files(model)]


def _files_at(path: Path) -> list[Path]:
    from onnxq.data.folders import Folder

    return Folder(path).files if path.is_dir() else [path]


def job_arguments(options: Options, *names: str) -> Options:
    """The samples and the runtime of `quantize` and `sensitivity`, and these other options."""
    given = {"data": data_of(options), "eval_data": data_of(options, "eval_data")}
    return given | picked(options, "stats", "labels", "task", "metric", *RUNNING, *names)
