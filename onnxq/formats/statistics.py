"""Calibration statistics as a file: an `.npz` of plain integers, with a JSON header. It holds no pickle."""

import hashlib
import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxq.data.samples import Reading
from onnxq.errors import Error, one_line
from onnxq.files import PathLike, require_writable, write_together
from onnxq.graph.ir import Constant, Model
from onnxq.numerics.histogram import Histogram, Statistics

FORMAT, VERSION = "onnxq-statistics", 1
_LARGEST_BYTES = 1 << 33


@dataclass(frozen=True)
class Part:
    """One run of `calibrate`."""

    index: int
    """From 1 to `count`."""
    count: int
    samples: int
    digest: str
    """Of the samples that it saw."""
    origin: str
    """Of the whole data's first run and length."""

    def overlaps(self, other: "Part") -> bool:
        if self.count == other.count:
            return self.digest == other.digest and self.index == other.index
        return self.origin == other.origin and (self.index - other.index) % math.gcd(self.count, other.count) == 0


class Stats:
    """What `calibrate` and `merge` return, and `quantize` takes as `stats`."""

    def __init__(
        self,
        model: str,
        parts: Sequence[Part],
        statistics: Statistics,
        shapes: dict[str, Any],
        read: Sequence[Path] = (),
    ) -> None:
        self._model, self._parts, self._statistics, self._shapes, self._read = model, parts, statistics, shapes, read
        self._left_over = 0

    @property
    def samples(self) -> int:
        return self._statistics.samples

    @property
    def missing_shards(self) -> list[str]:
        present = {(part.origin, part.index, part.count) for part in self._parts}
        sets = {(origin, count) for origin, _, count in present}
        if len({origin for origin, _ in sets}) < len(sets):  # split in several ways, which may still cover it all
            return []
        return [f"{i}/{n}" for origin, n in sorted(sets) for i in range(1, n + 1) if (origin, i, n) not in present]

    def save(self, path: PathLike) -> None:
        require_writable([Path(path)], self._read)
        write_together({Path(path): self._write})

    def _write(self, file: BinaryIO) -> None:
        histograms = dict(sorted(self._statistics.histograms.items()))
        header = {
            "format": FORMAT,
            "version": VERSION,
            "model": self._model,
            "parts": sorted((asdict(part) for part in self._parts), key=lambda part: list(part.values())),
            "shapes": self._shapes,
            "histograms": {
                name: [*((x.low, x.high) if x.total else (None, None)), x.zeros, x.first_bin, len(x.counts)]
                for name, x in histograms.items()
            },
            "magnitudes": {k: v if math.isfinite(v) else None for k, v in sorted(self._statistics.magnitudes.items())},
        }
        counts = np.concatenate([np.zeros(0, np.int64), *(x.counts for x in histograms.values())])
        np.savez_compressed(
            file, header=np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8), counts=counts
        )


def read_stats(source: PathLike | Stats) -> Stats:
    if isinstance(source, Stats):
        return source
    try:
        path = Path(source)
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _LARGEST_BYTES:
                raise ValueError(f"it unpacks to over {_LARGEST_BYTES} bytes")
        with np.load(path, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            if header["version"] != VERSION:
                raise Error(f"{path}: got version {header['version']!r}, expected {VERSION}. A newer onnxq may read it")
            return _stats_of(header, arrays["counts"].astype(np.int64), path)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as cause:
        raise Error(
            f"{source}: got a missing, damaged or other file ({one_line(cause)}), expected one from `onnxq calibrate`"
        ) from cause


def merge_stats(sources: Sequence[PathLike | Stats]) -> Stats:
    total, seen = Statistics(), Reading()
    parts: list[tuple[Part, str]] = []
    every = [(read_stats(x), f"statistics {i}" if isinstance(x, Stats) else str(x)) for i, x in enumerate(sources)]
    if not every:
        raise Error("got no statistics, expected at least one file")
    first, first_label = every[0]
    for stats, label in every:
        if stats._model != first._model:
            raise Error(f"{label} is of another model than {first_label}. Merge only statistics of one model")
        if stats._statistics.histograms.keys() != first._statistics.histograms.keys():
            raise Error(
                f"{label} holds other tensors than {first_label}. Give --all-tensors to every shard, or to none"
            )
        for part in stats._parts:
            if twin := next((name for other, name in parts if part.overlaps(other)), None):
                raise Error(
                    f"{label}: the samples of shard {part.index}/{part.count} are in {twin} too. Give each once"
                )
            parts.append((part, label))
        total.merge(stats._statistics)
        seen.merge(Reading(shapes=stats._shapes))
    read = [path for one, _ in every for path in one._read]
    return Stats(first._model, [part for part, _ in parts], total, seen.shapes, read)


def fingerprint(source: Model) -> str:
    """Of a model's wiring and constants, however its file is laid out. Version 1 files depend on this recipe."""
    digest = hashlib.sha256()
    wiring = ([node.kind, *(tensor.name for tensor in (*node.inputs, *node.outputs))] for node in source.nodes())
    digest.update(json.dumps(sorted(wiring)).encode())
    for name, tensor in sorted(source.tensors().items()):
        if isinstance(tensor, Constant) and not tensor.values.dtype.hasobject:
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(tensor.values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _stats_of(header: dict[str, Any], counts: Any, path: Path) -> Stats:
    parts, start = [Part(**part) for part in header["parts"]], 0
    statistics = Statistics(sum(part.samples for part in parts))
    for name, (low, high, zeros, first_bin, length) in header["histograms"].items():
        ends = (math.inf, -math.inf) if low is None else (float(low), float(high))
        statistics.histograms[name] = Histogram(*ends, int(zeros), int(first_bin), counts[start : start + length])
        start += length
    if start != len(counts):
        raise ValueError("its counts do not match its header")
    statistics.magnitudes = {name: math.inf if x is None else float(x) for name, x in header["magnitudes"].items()}
    return Stats(header["model"], parts, statistics, header["shapes"], [path])
