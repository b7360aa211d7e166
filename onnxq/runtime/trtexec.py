"""Building and running engines with TensorRT's `trtexec`. Flags and files are as its source has them, from 8.6 on."""

import json
import re
import shutil
import subprocess
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxq.errors import Error, one_line, says_no_memory
from onnxq.numerics.arrays import Array
from onnxq.runtime.runner import TimedRun
from onnxq.runtime.trtexec_files import failure_reason, read_outputs
from onnxq.targets.tensorrt_ops import Version, version_text
from onnxq.targets.trtexec import shapes_spec, spec_name

_OLDEST = (8, 6)
FIRST_WITH_INT64 = (9, 0)
FIRST_WITH_INT64_SHAPES = (10, 12)
"""Before it, trtexec hands int32 values to an int64 input that sets a shape."""
_FIRST_TO_PRINT_UINT8 = (10, 16)
_FIRST_WITH_GRAPHS = (11, 0)
_TIMING = ("--warmUp=200", "--duration=1")
_WITHOUT_LAUNCH_TIME = ("--useCudaGraph", "--useSpinWait")  # the defaults from 11 on
_TIMES_FILE = "times.json"
_OUTPUTS_FILE = "outputs.json"


class Trtexec:
    """The `trtexec` on the PATH, working in one folder."""

    def __init__(self, folder: Path) -> None:
        if (found := shutil.which("trtexec")) is None:
            raise Error(
                "--runtime trtexec needs TensorRT's trtexec, which is not on the PATH. Add its folder, which is "
                "/usr/src/tensorrt/bin on a Jetson, or use --runtime onnxruntime"
            )
        self._program = Path(found).absolute()
        self.folder = folder
        self.version = self._version()
        self._names: list[str] = []

    def fresh_name(self, wish: str) -> str:
        """A name for an engine, which no earlier engine in this folder has."""
        name = f"{wish}{len(self._names)}" if wish in self._names else wish
        self._names.append(name)
        return name

    def build(self, model: Path, engine: str, flags: Sequence[str]) -> None:
        """Build a model into an engine of this name."""
        words = [f"--onnx={model}", f"--saveEngine={engine}.engine", "--skipInference", *flags]
        self._call(words, f"build the {engine} engine")

    def run(
        self,
        engine: str,
        shapes: Mapping[str, Sequence[int]],
        inputs: Mapping[str, Array],
        uint8_outputs: Container[str],
    ) -> TimedRun:
        """Time an engine on one feed."""
        for stale in (_TIMES_FILE, _OUTPUTS_FILE):
            (self.folder / stale).unlink(missing_ok=True)
        words = [f"--loadEngine={engine}.engine", f"--exportTimes={_TIMES_FILE}", f"--exportOutput={_OUTPUTS_FILE}"]
        if shapes:
            words.append(f"--shapes={shapes_spec(shapes)}")
        if input_files := self._write_inputs(inputs):
            words.append(f"--loadInputs={','.join(input_files)}")
        if self.version < _FIRST_WITH_GRAPHS:
            words += _WITHOUT_LAUNCH_TIME
        self._call([*words, *_TIMING], f"run the {engine} engine")
        try:
            return self._read_run(uint8_outputs)
        except (OSError, ValueError, KeyError, TypeError) as cause:
            version = version_text(self.version)
            raise Error(f"what trtexec {version} wrote could not be read: {one_line(cause)}. Time it by hand") from None

    def _write_inputs(self, inputs: Mapping[str, Array]) -> list[str]:
        """Write each input to a file. Returns the entries for `--loadInputs`."""
        entries = []
        for index, (name, values) in enumerate(inputs.items()):
            self._as_the_engine_takes(values).tofile(self.folder / f"{index}.bin")
            if values.size:  # an empty file fails trtexec's size check
                entries.append(f"{spec_name(name)}:{index}.bin")
        return entries

    def _read_run(self, uint8_outputs: Container[str]) -> TimedRun:
        rows = json.loads((self.folder / _TIMES_FILE).read_bytes())
        times = [float(row["computeMs"]) for row in rows]
        as_characters = uint8_outputs if self.version < _FIRST_TO_PRINT_UINT8 else ()
        outputs = read_outputs((self.folder / _OUTPUTS_FILE).read_bytes(), as_characters)
        if not times or min(times) <= 0:
            raise ValueError("it holds no times")
        return TimedRun(float(np.median(times)), outputs)

    def _as_the_engine_takes(self, values: Array) -> Array:
        """The parser narrows the types that TensorRT lacks."""
        if values.dtype == np.float64:
            return values.astype(np.float32)
        if values.dtype == np.int64 and self.version < FIRST_WITH_INT64:
            return values.astype(np.int32)
        return values

    def _version(self) -> Version:
        found = re.search(r"\[TensorRT v(\d+)\]", self._call(["--help"], "start"))
        number = int(found[1]) if found else 0
        # 8601 is 8.6.1, and 100300 is 10.3.0.
        minors_per_major = 10 if number < 10_000 else 100
        version = divmod(number // 100, minors_per_major)
        if version < _OLDEST:
            got = f"version {version_text(version)}" if found else "no version from it"
            raise Error(f"{self._program}: got {got}, expected TensorRT {version_text(_OLDEST)} or later")
        return version

    def _call(self, words: Sequence[str], purpose: str) -> str:
        try:
            done = subprocess.run([self._program, *words], cwd=self.folder, capture_output=True, check=False)
        except OSError as cause:
            raise Error(f"{self._program} cannot be started: {cause.strerror}") from None
        log = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode:
            reason = one_line(failure_reason(log))
            if says_no_memory(reason):
                raise MemoryError(f"in trtexec: {reason}")
            raise Error(f"trtexec failed to {purpose} (status {done.returncode}): {reason}")
        return log
