"""What every source of samples is given, and what it gives back. `sources` lists them all."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from onnxq.data.batch import RawFeed
from onnxq.data.file_kinds import SCRIPT
from onnxq.data.folders import Folder
from onnxq.data.options import Data
from onnxq.data.state import State
from onnxq.data.stored_array import stored_arrays
from onnxq.graph.ir import Model, Tensor

Kind = Literal["arrays", "images", "audio", "text"]
"""What the user gave. Arrays may hold images or tokens too, which only their values show: see `guessing`."""


@dataclass(frozen=True)
class Source:
    """A stream of raw feeds, with what is known about them."""

    feeds: Callable[[], Iterator[RawFeed]]
    repeats: bool
    """Whether reading it again gives the same samples in the same order."""
    kind: Kind = "arrays"
    mask: str | None = None
    """The input that is 0 at padding, if the source makes that input itself."""
    state: State | None = None
    """The model's state, if the source has worked it out. Otherwise the first feed shows which inputs are left out."""
    files: Sequence[Path] = ()
    """The files that it reads."""
    ignored: Sequence[Path] = ()
    """The files that it was told hold no samples."""
    notes: Sequence[str] = ()
    """What was chosen or skipped in reading it."""
    vocabulary: Mapping[int, str] = field(default_factory=dict)
    """The tokens that the model's outputs stand for, by their ids, if its settings came with them."""
    cut_texts: int = 0
    """How many of its texts are truncated."""
    unknown_tokens: float = 0.0
    """The share of its texts' tokens that the tokenizer does not know."""


@dataclass(frozen=True)
class ModelAccess:
    """The whole model, for a source that needs more than its inputs. Text does, to find the longest length."""

    model: Model
    named_state: Mapping[str, str]
    """The state inputs that the user named, each with the output that feeds it."""
    accepts: Callable[[Sequence[RawFeed], State], bool]
    """Whether the model runs on these feeds."""


@dataclass(frozen=True)
class SourceRequest:
    """The user's data, as each source is asked to open it."""

    data: Data
    inputs: Sequence[Tensor]
    ignored: Sequence[Path]
    """Files, such as the labels, that may lie in a folder of samples and are no samples."""
    access: ModelAccess | None

    @cached_property
    def path(self) -> Path | None:
        """The file or folder that the user named, or None for a Python object."""
        if not isinstance(self.data.source, str | os.PathLike):
            return None
        script = SCRIPT.fullmatch(os.fspath(self.data.source))
        return Path(script["path"] if script else self.data.source)

    @cached_property
    def file(self) -> Path | None:
        """The path, if it is one file."""
        is_file = self.path is not None and self.path.exists() and not self.path.is_dir()
        return self.path if is_file else None

    @cached_property
    def folder(self) -> Folder | None:
        """What lies under the path, if it is a folder."""
        if self.path is None or not self.path.is_dir():
            return None
        return Folder(self.path, ignored=[path for path in self.ignored if not self._holds_samples(path)])

    @property
    def folder_files(self) -> list[Path]:
        """The files in the folder that may be samples. There are none if the data is no folder."""
        return [] if self.folder is None else self.folder.files

    def folder_files_with(self, suffixes: Collection[str]) -> list[Path]:
        return [path for path in self.folder_files if path.suffix.lower() in suffixes]

    def _holds_samples(self, path: Path) -> bool:
        """Whether a file of labels is an `.npz` that has the samples too."""
        if path.suffix.lower() != ".npz":
            return False
        with stored_arrays(path) as arrays:
            has_inputs = "arr_0" in arrays or any(tensor.name in arrays for tensor in self.inputs)
            return has_inputs and len(arrays) > 1
