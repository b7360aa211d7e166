"""A small trained model with its data, for a first run. CREDITS.md says where the data comes from."""

from importlib.resources import files
from pathlib import Path

from onnxq.errors import Error
from onnxq.files import bytes_writer, require_writable, write_together

_FILES = ("digits.onnx", "calibration.npz", "evaluation.npz", "labels.txt", "CREDITS.md")


def unpack(folder: Path) -> list[list[str]]:
    """Copy the files into a folder, and return the commands to run on them."""
    package = files(__name__)
    contents = {folder / name: (package / name).read_bytes() for name in _FILES}
    require_writable(contents, inputs=[])
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise Error(f"{path} already exists, and the demo would overwrite it. Choose another folder with -o")
    write_together({path: bytes_writer(content) for path, content in contents.items()})

    model = str(folder / "digits.onnx")
    calibration = str(folder / "calibration.npz")
    evaluation = str(folder / "evaluation.npz")
    labels = str(folder / "labels.txt")
    quantized = str(folder / "digits.int8.onnx")
    return [
        ["quantize", model, "--data", calibration, "-o", quantized],
        ["compare", model, quantized, "--data", evaluation, "--labels", labels],
    ]
