"""The commands that handle statistics and scales apart from quantizing."""

import re
from pathlib import Path
from typing import Any

import click

import onnxq
from onnxq.cli import options as shared
from onnxq.cli.help import GroupedCommand
from onnxq.errors import Error, printable

_output = click.option("-o", "--output", type=shared.OUTPUT, required=True, help="The file to write.")


@click.command(cls=GroupedCommand)
@click.argument("model", type=shared.FILE)
@_output
@shared.data_options
@click.option("--shard", metavar="I/N", default="1/1", help="Take every Nth sample, from the Ith. I counts from 1.")
@click.option("--all-tensors", is_flag=True, help="Also for the activations that no rule quantizes.")
def calibrate(model: Path, output: Path, shard: str, **options: Any) -> None:
    """Save statistics, for `quantize --stats` to try any method on."""
    from onnxq.report.wording import left_over_note

    numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if numbers is None or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise Error(f"--shard: got {shard!r}, expected I/N with I from 1 to N, such as 1/4")
    shared.require_outputs(options, [output], model)
    given = shared.picked(options, "all_tensors", *shared.RUNNING)
    stats = onnxq.calibrate(model, shared.required_data(options), shard=(int(numbers[1]), int(numbers[2])), **given)
    stats.save(output)
    for note in stats.notes:
        click.echo(note)
    click.echo(f"Wrote {printable(output)}: statistics of {stats.samples} samples{left_over_note(stats.left_over)}")


@click.command()
@click.argument("stats", type=shared.FILE, nargs=-1, required=True)
@_output
def merge(stats: tuple[Path, ...], output: Path) -> None:
    """Join the statistics of several shards."""
    merged = onnxq.merge(stats)
    merged.save(output)
    missing = f". Still missing: shard {', '.join(merged.missing_shards[:8])}" if merged.missing_shards else ""
    click.echo(f"Wrote {printable(output)}: statistics of {merged.samples} samples{missing}")


@click.command()
@click.argument("source", metavar="MODEL_OR_TABLE", type=shared.FILE)
@click.option(
    "--format", "form", type=click.Choice(["json", "csv", "tensorrt-cache", "ort-flatbuffer"]), default="json"
)
@_output
def table(source: Path, form: str, output: Path) -> None:
    """Read the scales out of any Q/DQ model, or convert a table."""
    rows = onnxq.table(source, output, form)["tensors"]
    activations = sum(row["kind"] == "activation" for row in rows)
    weights = f" and {len(rows) - activations} weights" if form in ("json", "csv") else ""
    click.echo(f"Wrote {printable(output)}: {activations} activations{weights}")


@click.command()
@click.argument("model", type=shared.FILE)
@_output
def strip(model: Path, output: Path) -> None:
    """Take out the Q/DQ nodes, which leaves an FP32 model."""
    from onnxq.api.extracting import write_stripped

    write_stripped(model, output)
    click.echo(f"Wrote {printable(output)}")
