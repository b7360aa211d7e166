"""Listing a folder of samples, and accounting for everything in it that is not read."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from onnxq.errors import Error, printable

_MOST_KINDS = 8


class Folder:
    """The files under a folder, through its links, in the order that people count: 2 before 10."""

    def __init__(self, root: Path) -> None:
        self.files: list[Path] = []
        self._root = root
        self._passed_over: Counter[str] = Counter()
        self._visited: set[Path] = set()
        self._above = set(root.resolve().parents)
        self._walk()
        self.files.sort(key=lambda path: (_counting_order(path), path))

    def unread(self, read: Iterable[Path]) -> str:
        """How many entries of each kind are not among those that are read, such as "200 .heic, 1 hidden"."""
        used = set(read)
        kinds = Counter(_kind(path) for path in self.files if path not in used) + self._passed_over
        counts = [f"{count} {printable(kind)}" for kind, count in kinds.most_common(_MOST_KINDS)]
        if rest := sum(count for _, count in kinds.most_common()[_MOST_KINDS:]):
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


def _counting_order(path: Path) -> list[list[str | int]]:
    pieces = (re.split(r"(\d+)", part) for part in path.parts)
    return [[int(text) if index % 2 else text for index, text in enumerate(part)] for part in pieces]
