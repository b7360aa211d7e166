"""Listing a folder of samples, and accounting for everything in it that is not read."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnxq.errors import Error, printable

_MOST_KINDS = 8


class Folder:
    """The files under a folder, through its links, in natural order: 2 before 10.

    Files that are `ignored` are neither listed nor reported as unread.
    """

    def __init__(self, root: Path, ignored: Sequence[Path] = ()) -> None:
        self.files: list[Path] = []
        self._root = root
        self._passed_over: Counter[str] = Counter()
        self._visited: set[Path] = set()
        self._above = set(root.resolve().parents)
        self._walk()
        if ignored:
            real_paths = {os.path.realpath(path) for path in ignored}
            self.files = [path for path in self.files if os.path.realpath(path) not in real_paths]
        self.files.sort(key=lambda path: (_natural_order(path), path))

    def unread(self, read: Iterable[Path]) -> str:
        """How many entries of each kind are not among those that are read, such as "200 .heic, 1 hidden"."""
        used = set(read)
        unused = Counter(_kind(path) for path in self.files if path not in used)
        kinds = (unused + self._passed_over).most_common()
        counts = [f"{count} {printable(kind)}" for kind, count in kinds[:_MOST_KINDS]]
        rest = sum(count for _, count in kinds[_MOST_KINDS:])
        if rest:
            counts.append(f"{rest} of other kinds")
        return ", ".join(counts)

    def _walk(self) -> None:
        pending = [self._root]
        while pending:
            folder = pending.pop()
            target = folder.resolve()
            # A link back up would never end, and a second link to one folder would give its samples twice.
            if target in self._visited or target in self._above:
                self._passed_over["repeated folder(s)"] += 1
                continue
            self._visited.add(target)
            try:
                pending += self._list(folder)
            except OSError as cause:
                raise Error(f"{folder}: {cause.strerror}; expected a folder of samples that can be read") from cause

    def _list(self, folder: Path) -> list[Path]:
        """Note a folder's files. Returns its subfolders, with the one to visit first at the end."""
        subfolders = []
        for path in folder.iterdir():
            if path.name.startswith(".") or path.name == "__MACOSX":
                self._passed_over["hidden"] += 1
            elif path.is_dir():
                subfolders.append(path)
            else:
                self.files.append(path)
        return sorted(subfolders, key=lambda path: (path.is_symlink(), path), reverse=True)


def _kind(path: Path) -> str:
    if not path.exists():
        return "broken link(s)"
    return path.suffix.lower() or "with no extension"


def _natural_order(path: Path) -> list[list[str | int]]:
    """A sort key in which runs of digits compare as numbers."""
    key = []
    for part in path.parts:
        pieces = re.split(r"(\d+)", part)  # every second piece is a run of digits
        key.append([int(piece) if index % 2 else piece for index, piece in enumerate(pieces)])
    return key
