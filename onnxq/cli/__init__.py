"""The `onnxq` command. It only parses, calls the API and prints."""

import signal
import sys
import threading
from functools import partial
from typing import Any

import click

from onnxq.cli.failures import explained
from onnxq.cli.inspecting import bench, check, compare, plan, sensitivity
from onnxq.cli.limits import load_scipy_while_there_is_room
from onnxq.cli.quantizing import demo, quantize
from onnxq.cli.scales import calibrate, merge, strip, table
from onnxq.cli.supervisor import STOP_SIGNALS, supervised
from onnxq.errors import printable

_INTERRUPTED = 130
_TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """SIGTERM as an exception, so that temporary files are removed as they are after Ctrl-C."""


def _stop(number: int, _: object) -> None:
    # A signal to the whole group comes again from the supervisor, and must not cut the cleaning up short.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: None)
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt


class _Commands(click.Group):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        command = partial(super().__call__, *arguments, **options)
        is_program = not arguments and not options  # a caller in Python keeps its own process
        return supervised(command) if is_program else command()

    def invoke(self, context: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                earlier_handler = signal.signal(number, _stop)
                context.call_on_close(partial(signal.signal, number, earlier_handler))
        try:
            load_scipy_while_there_is_room()
            return super().invoke(context)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as failure:
            message, status = explained(failure)
            click.echo(f"Error: {printable(message)}", err=True)
            sys.exit(status)
        except KeyboardInterrupt as interrupt:
            click.echo("Interrupted. Nothing was written.", err=True)
            sys.exit(_TERMINATED if isinstance(interrupt, _Terminated) else _INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[quantize, compare, bench, check, plan, sensitivity, calibrate, merge, table, strip, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="onnxq")
def main() -> None:
    """Quantize ONNX models to INT8, FP8 or INT4 for TensorRT.

    Exit status: 0 done; 1 a gate or a check failed, or the verdict is under --min-verdict; 2 wrong usage or input;
    3 onnxq itself failed, or memory ran out.
    """
