"""Putting a model and its samples into a folder, as model.onnx, calib.npz, eval.npz and perhaps labels.npy."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from corpus import DRAWN_PHOTOS, UNDRAWN_PHOTOS

Feed = dict[str, np.ndarray]


class Call(torch.nn.Module):
    """A model called with plain tensors, as the exporter needs."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self._call = call
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> object:
        return self._call(self.model, *inputs)


def save_samples(folder: Path, calibration: Feed, evaluation: Feed, labels: Sequence[int] | None = None) -> None:
    np.savez(folder / "calib.npz", **calibration)
    np.savez(folder / "eval.npz", **evaluation)
    if labels is not None:
        np.save(folder / "labels.npy", labels)


def save_draws(folder: Path, draws: Iterable[Feed], unseen: Feed) -> None:
    """Several calibration sets, as draw-0.npz and so on, and the samples that none of them has, as unseen.npz."""
    for index, feed in enumerate(draws):
        np.savez(folder / f"draw-{index}.npz", **feed)
    np.savez(folder / "unseen.npz", **unseen)


def save_photo_draws(folder: Path, feed_of: Callable[[Sequence[int]], Feed], step: int, draw_step: int = 1) -> None:
    """`feed_of` takes the photos' numbers. Each step takes every nth photo."""
    draws = (feed_of(photos[::draw_step]) for photos in DRAWN_PHOTOS)
    save_draws(folder, draws, feed_of(UNDRAWN_PHOTOS[::step]))


def save_feeds(folder: Path, calibration: Sequence[Feed], evaluation: Sequence[Feed]) -> None:
    """As the folders calib and eval, for samples that do not stack."""
    for name, feeds in (("calib", calibration), ("eval", evaluation)):
        (folder / name).mkdir(exist_ok=True)
        for index, feed in enumerate(feeds):
            np.savez(folder / name / f"{index}.npz", **feed)


def export(
    folder: Path, model: Call, feed: Feed, outputs: Sequence[str] = ("output",), axes: Sequence[str] = ("batch",)
) -> None:
    """With torch's TorchScript exporter. `axes` names the leading axes of the inputs, which stay dynamic."""
    dynamic = {name: dict(enumerate(axes)) for name in feed} | {name: {0: "batch"} for name in outputs}
    names = {"input_names": list(feed), "output_names": list(outputs), "dynamic_axes": dynamic}
    path = str(folder / "model.onnx")  # past 2 GB, the exporter takes no Path
    torch.onnx.export(model, _example(feed), path, opset_version=17, dynamo=False, **names)


def export_with_dynamo(folder: Path, model: Call, feed: Feed) -> None:
    names = {"input_names": list(feed), "output_names": ["output"]}
    torch.onnx.export(model, _example(feed, 1), folder / "model.onnx", dynamo=True, verbose=False, **names)


def copy_from_package(folder: Path, package: str, name: str) -> None:
    (found,) = (file for file in distribution(package).files if file.name == name)
    shutil.copyfile(found.locate(), folder / "model.onnx")


def _example(feed: Feed, rows: int = 2) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(values[:rows]) for values in feed.values())
