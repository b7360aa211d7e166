"""Print the benchmark tables as Markdown. See docs/benchmarks.md."""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from cpuinfo import get_cpu_info
from tabulate import tabulate

from benchmarks import accuracy, cpu, estimates, formats, gpu, kernels, promises, scaling, speed
from benchmarks.lab import Lab, has_vnni

TABLES = {
    "peers": accuracy.peers,
    "draws": accuracy.draws,
    "settings": accuracy.settings,
    "whole": accuracy.whole,
    "cost": speed.cost,
    "methods": accuracy.methods,
    "estimates": estimates.estimates,
    "variety": accuracy.variety,
    "floor": speed.floor,
    "samples": scaling.samples,
    "nodes": scaling.nodes,
    "huge": scaling.huge,
    "billion": scaling.billion,
    "promises": promises.promises,
    "fp8": formats.fp8,
    "int4": formats.int4,
    "decoding": formats.decoding,
    "fp16": formats.fp16,
    "plans": kernels.plans,
    "exporters": kernels.exporters,
    "latency": cpu.latency,
    "tuning": cpu.tuning,
    "gpu": gpu.engines,
}
_BY_DEFAULT = [name for name in TABLES if name not in ("gpu", "billion")]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("zoo", type=Path, help="the folder that models/export.py filled")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=_BY_DEFAULT, help="[all but gpu and billion]")
    parser.add_argument("--models", nargs="+", default=[], help="only these; all in the zoo by default")
    parser.add_argument("--modelopt", metavar="PYTHON", help="an interpreter that has Model Optimizer")
    parser.add_argument("--nncf", metavar="PYTHON", help="an interpreter that has NNCF")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score on every Nth evaluation sample")
    parser.add_argument("--rounds", type=int, default=3, help="of the timings against the floor")
    parser.add_argument("--draws", type=int, default=5, choices=range(1, 6), help="of the calibration data")
    parser.add_argument("--work", type=Path, help="keep outputs and results here, and go on from those that it has")
    parser.add_argument("--picture", type=Path, help="also draw the peers' accuracy into this .svg or .png")
    arguments = parser.parse_args()
    pythons = {"onnxruntime": sys.executable, "modelopt": arguments.modelopt, "nncf": arguments.nncf}
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        counts = arguments.every, arguments.rounds, arguments.draws
        lab = Lab(arguments.zoo.absolute(), work, arguments.models, pythons, *counts)
        print(_setting(lab))
        for name in arguments.tables:
            table = tabulate(list(TABLES[name](lab)), "keys", "github", disable_numparse=True, missingval="-")
            print(f"\n## {name}\n\n{TABLES[name].__doc__}\n\n{table or 'The zoo has none of its models.'}", flush=True)
        if arguments.picture:
            from benchmarks.picture import draw

            draw(accuracy.outcomes(lab), arguments.picture)


def _setting(lab: Lab) -> str:
    processor = get_cpu_info()
    vnni = "with" if has_vnni() else "without"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [f"{name} {version(name)}" for name in ("onnxq", "onnx", "onnxruntime", "numpy", "scipy")]
    return (
        f"{processor['brand_raw']}, {os.cpu_count()} cores, {vnni} VNNI, {memory:.0f} GiB; {platform.system()}, "
        f"Python {platform.python_version()}; {', '.join(versions + lab.peer_versions())}"
    )


if __name__ == "__main__":
    main()
