"""The commands that write no model."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import onnxq
from onnxq.cli import options as shared
from onnxq.cli.help import GroupedCommand
from onnxq.errors import Error
from onnxq.files import json_writer, text_writer, write_together
from onnxq.speed import JUDGING_RUNTIMES, RUNTIMES
from onnxq.targets import DEFAULT_GPU, GPUS, TARGETS


@click.command(cls=GroupedCommand)
@click.argument("fp32", type=shared.FILE)
@click.argument("quantized", type=shared.FILE)
@shared.data_options
@shared.judging_options
@shared.gate_options
@shared.verdict_option
@click.option(
    "--runtime", type=click.Choice(JUDGING_RUNTIMES), default=RUNTIMES[0], help="For QUANTIZED. [onnxruntime]"
)
@click.option("--layers", is_flag=True, help="Also give the error after each layer.")
@shared.json_option
@shared.html_option
def compare(fp32: Path, quantized: Path, json_path: Path | None, html_path: Path | None, **options: Any) -> None:
    """Say how well one model keeps another's answers. A bad verdict or a gate that fails gives exit status 1."""
    from onnxq.report.comparison import comparison_text

    shared.require_outputs(options, [json_path, html_path], fp32, quantized)
    if options["scheduler"] is not None:
        raise Error("--scheduler spreads calibration and sensitivity, and compare does neither. Drop it")
    data = shared.required_data(options, "eval_data" if options["eval_data"] else "data")
    judging = ("task", "metric", "judge_output", "labels", "output_mask", "min_verdict")
    given = shared.picked(options, *judging, *shared.GATES, "runtime", "provider", "op_library")
    # An engine hides its layers, and generation has too many steps to follow them.
    page_shows_layers = html_path is not None and options["runtime"] == "onnxruntime" and not _has_encoder(fp32)
    result = onnxq.compare(fp32, quantized, data, layers=options["layers"] or page_shows_layers, **given)
    pages = {} if html_path is None else {html_path: result.to_html()}
    _report(result, comparison_text(result, options["layers"]), json_path, pages)
    if not result.passed:
        sys.exit(1)


@click.command(cls=GroupedCommand)
@click.argument("fp32", type=shared.FILE)
@click.argument("quantized", type=shared.FILE)
@shared.data_options
@click.option("--runtime", type=click.Choice(RUNTIMES), default=RUNTIMES[0], help=f"What runs them. [{RUNTIMES[0]}]")
@click.option("--min-speedup", type=float, metavar="X", help="Of the interval's low end.")
@shared.json_option
def bench(fp32: Path, quantized: Path, json_path: Path | None, **options: Any) -> None:
    """Time two models in turns on this machine. A gate that fails gives exit status 1."""
    shared.require_outputs(options, [json_path], fp32, quantized)
    if options["scheduler"] is not None:
        raise Error("--scheduler spreads calibration and sensitivity, and bench times this machine. Drop it")
    given = shared.picked(options, "runtime", "min_speedup", "provider", "op_library")
    result = onnxq.bench(fp32, quantized, shared.required_data(options), **given)
    _report(result, str(result), json_path)
    if not result.passed:
        sys.exit(1)


@click.command()
@click.argument("model", type=shared.FILE)
@click.option("--target", type=click.Choice(list(TARGETS)), help="[the one it was written for, or tensorrt]")
@click.option("--build", is_flag=True, help="Have TensorRT-RTX build it, and read its kernels. Needs no GPU.")
@click.option("--shape", metavar="NAME:1x3x640x640", multiple=True, help="An input's shape for --build. Repeatable.")
@shared.dim_option
@click.option("--gpu", type=click.Choice(GPUS), help=f"The generation that --build plans kernels for. [{DEFAULT_GPU}]")
@shared.json_option
def check(model: Path, shape: tuple[str, ...], json_path: Path | None, **options: Any) -> None:
    """Check any Q/DQ model against a target's rules."""
    shared.require_outputs({}, [json_path], model)
    result = onnxq.check(model, shapes=dict(map(_named_shape, shape)), **options)
    _report(result, str(result), json_path)
    if not result.passed:
        sys.exit(1)


@click.command(cls=GroupedCommand)
@click.argument("model", type=shared.FILE)
@shared.recipe_options
@shared.json_option
def plan(model: Path, json_path: Path | None, **options: Any) -> None:
    """Show what would be quantized, what not, and why. Needs no data."""
    shared.require_outputs(options, [json_path], model)
    result = onnxq.plan(model, shared.recipe_of(options))
    _report(result, str(result), json_path)


@click.command(cls=GroupedCommand)
@click.argument("model", type=shared.FILE)
@shared.data_options
@shared.stats_option
@shared.recipe_options
@shared.judging_options
@click.option(
    "--rank-by",
    type=click.Choice(["sqnr", "score", "agreement", "accuracy", "metric"]),
    help="[metric if given, else sqnr]",
)
@shared.json_option
@shared.html_option
def sensitivity(model: Path, json_path: Path | None, html_path: Path | None, **options: Any) -> None:
    """Rank layers by the output error when only that one is quantized."""
    shared.require_outputs(options, [json_path, html_path], model)
    result = onnxq.sensitivity(model, recipe=shared.recipe_of(options), **shared.job_arguments(options, "rank_by"))
    pages = {} if html_path is None else {html_path: result.to_html()}
    _report(result, str(result), json_path, pages)


def _has_encoder(model: Path) -> bool:
    from onnxq.model_folder.layout import source_layout

    return model.is_dir() and source_layout(model).encoder is not None


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, lengths = text.rpartition(":")
    if not name or not all(length.isdecimal() for length in lengths.split("x")):
        raise Error(f"--shape: got {text!r}, expected a name and lengths, such as input:1x3x640x640")
    return name, [int(length) for length in lengths.split("x")]


def _report(result: Any, text: str, json_path: Path | None, pages: Mapping[Path, str] = {}) -> None:
    writers = {path: text_writer(page) for path, page in pages.items()}
    write_together(writers | ({} if json_path is None else {json_path: json_writer(result.to_json())}))
    click.echo(text)
