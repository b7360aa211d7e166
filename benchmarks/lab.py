"""Running and scoring tools on a zoo of models. Each run is made once, however many tables show it."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from benchmarks import scoring

# The tables that run each model many times keep to these.
CORE = ("resnet18", "resnet50", "ocr-det", "distilbert", "minilm", "vit")
REFERENCE = (*CORE, "mobilenet", "yolox", "dinov2", "smollm2")
MOBILE = ("mobilenet", "mobilenet-small")
TRANSFORMERS = ("distilbert", "minilm", "vit", "dinov2", "smollm2")
ROTATED = ("minilm", "vit", "dinov2", "smollm2")  # the models that also get --refine best
BILLION = "smollm2-1.7b"
EXPORTED = ("bert", "llama", "wav2vec2")
EXPORTERS = ("eager", "sdpa", "dynamo18", "dynamo23")
JOBS = Path(__file__).with_name("jobs")
PEER_SECONDS = 900
DEFAULT = "onnxq"
BEST = "onnxq --refine best"
# The reference models whose outputs have a vector for each token, padding included.
OUTPUT_MASKS = {"minilm": "attention_mask"}
Row = dict[str, object]
# The scorer's figures, or why a run left nothing to score.
Outcome = Mapping[str, float] | str


@dataclass(frozen=True)
class Peer:
    """Another quantizer, with the settings that it is tried with. `jobs/peer.py` defines those variants."""

    tool: str
    variants: tuple[str, ...]
    transformer_variants: tuple[str, ...] = ()
    """Those that are also tried on a transformer."""

    def variants_for(self, model: str) -> tuple[str, ...]:
        return self.variants + self.transformer_variants if model in TRANSFORMERS else self.variants


PEERS = {
    "onnxruntime": Peer("onnxruntime", ("max", "percentile")),
    "Model Optimizer": Peer("modelopt", ("default",), transformer_variants=("weighted",)),
    "NNCF": Peer("nncf", ("default",)),
}


@dataclass(frozen=True)
class Run:
    output: Path
    seconds: float
    peak: float
    """In bytes."""
    status: int | None
    """None if it ran out of time."""

    @property
    def finished(self) -> bool:
        return self.status == 0

    @property
    def failure(self) -> str:
        return "timed out" if self.status is None else "failed"

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads(self.output.with_suffix(".json").read_text())


@dataclass(frozen=True)
class Lab:
    zoo: Path
    work: Path
    only: Sequence[str]
    pythons: Mapping[str, str | None]
    """The interpreter that runs each peer."""
    every: int
    """Accuracy is taken on every nth evaluation sample."""
    rounds: int
    draws: int

    def models(self, names: Sequence[str] = REFERENCE) -> list[str]:
        """Those of `names` that the zoo has and the user asked for."""
        wanted = [name for name in names if not self.only or name in self.only]
        return [name for name in wanted if (self.zoo / name / "model.onnx").exists()]

    def samples(self, name: str, split: str = "calib") -> Path:
        folder = self.zoo / name / split
        return folder if folder.is_dir() else folder.with_suffix(".npz")

    def path(self, *key: object) -> Path:
        return self.work / re.sub(r"[^\w.]+", "-", "_".join(map(str, key)))

    def once(self, key: Sequence[object], compute: Callable[[], Any]) -> Any:
        """The result of `compute`, which is kept in the work folder as JSON."""
        path = self.path(*key, ".result")
        if not path.exists():
            print("measuring", *key, file=sys.stderr, flush=True)
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    def run(self, key: Sequence[object], command: Callable[[Path], Sequence[object]], may_fail: bool = False) -> Run:
        """Time a whole process. `command` is given the path for its output. One that may fail has a time limit."""
        output = self.path(*key, ".onnx")

        def measure() -> dict[str, float]:
            words = [sys.executable, JOBS / "measure.py", PEER_SECONDS if may_fail else 0, *command(output)]
            done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
            output.with_suffix(".log").write_text(done.stderr)
            cost = json.loads(done.stdout)
            if cost["status"] and not may_fail:
                raise SystemExit(f"{' '.join(map(str, key))} failed:\n{done.stderr[-2000:]}")
            return cost

        cost = self.once(key, measure)
        return Run(output, cost["seconds"], cost["peak"], cost["status"])

    def quantize(self, name: str, flags: str = "", repeat: int = 0, split: str = "calib") -> Run:
        mask = f" --output-mask {OUTPUT_MASKS[name]}" if name in OUTPUT_MASKS else ""
        command = quantizing(self.zoo / name / "model.onnx", self.samples(name, split), flags + mask)
        return self.run((name, "onnxq", flags, repeat, split), command)

    def own_runs(self, name: str) -> dict[str, Run]:
        """onnxq's defaults and, on the transformers that gain from it, its best refinement."""
        runs = {DEFAULT: self.quantize(name)}
        if name in ROTATED:
            runs[BEST] = self.quantize(name, "--refine best")
        return runs

    def peer_runs(self, name: str) -> dict[str, dict[str, Run]]:
        """The runs of each peer that is installed, by variant."""
        runs = {}
        for label, peer in PEERS.items():
            if self.pythons[peer.tool]:
                runs[label] = {variant: self.peer(name, peer.tool, variant) for variant in peer.variants_for(name)}
        return runs

    def peer(self, name: str, tool: str, variant: str) -> Run:
        def command(output: Path) -> list[object]:
            job = [self.pythons[tool], JOBS / "peer.py", tool, variant]
            return [*job, self._tidied(name), self.samples(name), output]

        return self.run((name, tool, variant), command, may_fail=True)

    def score(self, name: str, run: Run, *, fused: bool = False, whole: bool = False, split: str = "eval") -> Outcome:
        """`fused` allows onnxruntime's integer kernels, and `whole` scores on every evaluation sample."""
        every = 1 if whole else self.every

        def compute() -> Outcome:
            try:
                return scoring.score(self.zoo / name, run.output, fused, every, split)
            except onnxruntime_errors.Fail:
                return "does not run"

        if not run.finished:
            return run.failure
        return self.once(("score", run.output.stem, fused, every, split), compute)

    def builds(self, model: Path) -> bool:
        if find_spec("tensorrt_rtx") is None:
            raise SystemExit("this table says whether TensorRT builds each model. Install onnxq's extra `tensorrt`")
        command = [sys.executable, "-m", "onnxq", "check", str(model), "--build"]

        def build() -> bool:
            return subprocess.run(command, capture_output=True, check=False).returncode == 0

        return self.once(("build", model.stem), build)

    def peer_versions(self) -> list[str]:
        packages = {"nvidia-modelopt": self.pythons["modelopt"], "nncf": self.pythons["nncf"]}
        program = "import importlib.metadata as m, sys; print(sys.argv[1], m.version(sys.argv[1]), end='')"
        return [subprocess.check_output([py, "-c", program, name], text=True) for name, py in packages.items() if py]

    def _tidied(self, name: str) -> Path:
        """The peers need opset 13 for scales per channel, and find only the weights that are initializers."""
        path = self.path(name, "tidied.onnx")
        if not path.exists():
            model = onnx.load(self.zoo / name / "model.onnx")
            if model.opset_import[0].version < 13:
                model = onnx.version_converter.convert_version(model, 17)
                model.ir_version = 8
            for index, node in reversed(list(enumerate(model.graph.node))):
                if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                    values = onnx.numpy_helper.to_array(node.attribute[0].t)
                    model.graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
                    del model.graph.node[index]
            onnx.save(model, path)
        return path


def quantizing(model: Path, data: Path, flags: str) -> Callable[[Path], list[object]]:
    """The command of `onnxq quantize`, as `Lab.run` takes it. A bad verdict is a figure too, and no failure."""
    head = [sys.executable, "-m", "onnxq", "quantize", model, "--data", data, "--min-verdict", "bad", *flags.split()]
    return lambda output: [*head, "-o", output, "--json", output.with_suffix(".json")]


def has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


def yes_or_no(truth: bool) -> str:
    return "yes" if truth else "NO"


def closeness_text(figures: Mapping[str, float]) -> str:
    return f"KL {figures['kl']:.1f}" if "kl" in figures else f"{figures['sqnr']:.1f}"


def accuracy_text(outcome: Outcome) -> str:
    return outcome if isinstance(outcome, str) else f"{closeness_text(outcome)} ({outcome['int8']})"


def cost_text(run: Run) -> str:
    cost = f"{run.seconds:.0f} s, {gigabytes(run.peak)}"
    return cost if run.finished else f"{run.failure} at {cost}"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"
