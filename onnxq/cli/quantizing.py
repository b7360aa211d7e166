"""The commands that write a quantized model."""

import sys
from pathlib import Path
from typing import Any

import click

import onnxq
from onnxq.cli import options as shared
from onnxq.cli.help import GroupedCommand
from onnxq.files import beside, file_path
from onnxq.options.settings import Settings
from onnxq.speed import JUDGING_RUNTIMES


@click.command(cls=GroupedCommand)
@click.argument("model", type=shared.FILE)
@click.option(
    "-o", "--output", "place", metavar="PATH", help="A file, or a folder. [NAME.FORMAT.onnx, or FOLDER.FORMAT]"
)
@shared.data_options
@shared.stats_option
@click.option("--scales", type=shared.FILE, help="A scale table or a TensorRT calibration cache to apply.")
@shared.recipe_options
@shared.judging_options
@shared.gate_options
@shared.verdict_option
@click.option("--tune", is_flag=True, help="Leave in float what measures slower on this machine.")
@click.option("--runtime", type=click.Choice(JUDGING_RUNTIMES), help="What --tune times. [onnxruntime]")
@shared.json_option
@shared.html_option
@click.option("--verbose", is_flag=True, help="Also print the float layers, the refinement and each output's error.")
def quantize(model: Path, place: str | None, json_path: Path | None, html_path: Path | None, **options: Any) -> None:
    """Write a quantized model and its scale table. MODEL is a file, or a folder from Optimum or the Hub.

    With a budget, such as --min-score or --min-sqnr, the least compute that meets it stays in float. A bad verdict
    gives exit status 1, and the files are still written.
    """
    from onnxq.api.arguments import paths_among
    from onnxq.api.folders import is_folder
    from onnxq.model_folder.saving import default_output, require_place
    from onnxq.report.summary import summary_text

    def output_for(layer_format: str) -> Path:
        if is_folder(model):
            return Path(place) if place else default_output(model, layer_format)
        default = beside(model, f".{layer_format}.onnx")
        return file_path(place, default.name) if place else default

    recipe = shared.recipe_of(options)
    output = output_for(recipe.format or Settings.format)
    if is_folder(model):
        require_place(output, model, filter(None, (json_path, html_path)))
    else:
        writes_recipe = options["tune"] or any(options[gate] is not None for gate in shared.GATES)
        extras = [beside(output, ".scales.json"), beside(output, ".recipe.toml") if writes_recipe else None]
        shared.require_outputs(options, [output, *extras, json_path, html_path], model)

    arguments = shared.job_arguments(options, "scales", "dim", "tune", "runtime", "min_verdict", *shared.GATES)
    result = onnxq.quantize(model, recipe=recipe, **arguments)
    result.files_read += paths_among(options["recipe"])
    output = output_for(result.summary.format)  # a table or a quantized source may have decided it
    saved = result.save(output, json=json_path, html=html_path)
    click.echo(summary_text(result.summary, saved, verbose=options["verbose"]))
    if not result.passed:
        sys.exit(1)


@click.command()
@click.option("-o", "--output", type=shared.FILE, default="onnxq-demo", help="The folder to work in. [onnxq-demo]")
@click.pass_context
def demo(context: click.Context, output: Path) -> None:
    """Quantize and compare a small digit classifier that ships with onnxq."""
    import shlex

    from onnxq.demo import unpack

    group = context.find_root().command
    assert isinstance(group, click.Group)
    for name, *arguments in unpack(output):
        click.echo(f"$ {shlex.join(['onnxq', name, *arguments])}")
        command = group.commands[name]
        with command.make_context(name, arguments, context) as inner:
            command.invoke(inner)
        click.echo()
