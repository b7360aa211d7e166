"""Calibration statistics as a file: an `.npz` of plain integers, with a JSON header. It holds no pickle."""

import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxq.data.profile import DataProfile
from onnxq.errors import Error, one_line
from onnxq.files import PathLike, require_writable, write_together
from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Histogram, Statistics
from onnxq.storage.fingerprints import fingerprint, structure_fingerprint

FORMAT, VERSION = "onnxq-statistics", 1
_LARGEST_BYTES = 1 << 33
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Shard:
    """The samples that one run of `calibrate` saw."""

    index: int
    """From 1 to `count`."""
    count: int
    samples: int
    digest: str
    """A hash of its samples."""
    origin: str
    """A hash of the whole data's first run, with its length."""

    def overlaps(self, other: "Shard") -> bool:
        if self.count == other.count:
            return self.digest == other.digest and self.index == other.index
        return self.origin == other.origin and (self.index - other.index) % math.gcd(self.count, other.count) == 0


@dataclass(frozen=True, eq=False)
class SavedStatistics:
    """Statistics with their origin: what `calibrate` and `merge` return, and `quantize` takes as `stats`."""

    fingerprint: str
    """The hash of the wiring and constants of the model that they were measured on."""
    shards: Sequence[Shard]
    statistics: Statistics = field(repr=False)
    shapes: dict[str, Any]
    files_read: Sequence[Path] = ()
    left_over: int = 0
    """Samples at the end of the data that did not fill the model's fixed batch."""
    structure: str | None = None
    """The hash of all else that decides that model's values. None where the file has none."""
    notes: Sequence[str] = ()
    """What was chosen or skipped in reading the data. They are not saved."""

    @property
    def samples(self) -> int:
        return self.statistics.samples

    @property
    def missing_shards(self) -> list[str]:
        present = {(shard.origin, shard.index, shard.count) for shard in self.shards}
        sets = {(origin, count) for origin, _, count in present}
        if len({origin for origin, _ in sets}) < len(sets):  # split in several ways, which may still cover it all
            return []
        return [f"{i}/{n}" for origin, n in sorted(sets) for i in range(1, n + 1) if (origin, i, n) not in present]

    def is_of(self, source: Model) -> bool:
        return self.structure in (None, structure_fingerprint(source)) and self.fingerprint == fingerprint(source)

    def require_model(self, source: Model) -> None:
        """Refuse a model other than the one that they were measured on."""
        if not self.is_of(source):
            raise Error(
                f"the statistics are of another model than {source.label}, whose weights, nodes, attributes or opset "
                "differ. Run `onnxq calibrate` on this one"
            )

    def save(self, path: PathLike) -> None:
        require_writable([Path(path)], self.files_read)
        write_together({Path(path): self._write})

    def _write(self, file: BinaryIO) -> None:
        histograms = dict(sorted(self.statistics.histograms.items()))
        header = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.fingerprint,
            "structure": self.structure,
            "parts": sorted((asdict(shard) for shard in self.shards), key=lambda shard: list(shard.values())),
            "shapes": self.shapes,
            "histograms": {
                name: [*((x.low, x.high) if x.total else (None, None)), x.zeros, x.first_bin, len(x.counts)]
                for name, x in histograms.items()
            },
            "magnitudes": {k: v if math.isfinite(v) else None for k, v in sorted(self.statistics.magnitudes.items())},
        }
        counts = np.concatenate([np.zeros(0, np.int64), *(x.counts for x in histograms.values())])
        text = json.dumps(header, allow_nan=False).encode()
        np.savez_compressed(file, header=np.frombuffer(text, np.uint8), counts=counts)


def read_stats(source: PathLike | SavedStatistics) -> SavedStatistics:
    """The statistics in a file, or the object itself."""
    if isinstance(source, SavedStatistics):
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
    except _DAMAGE as cause:
        raise Error(
            f"{source}: got a missing, damaged or other file ({one_line(cause)}), expected one from `onnxq calibrate`"
        ) from cause


def merge_stats(sources: Sequence[PathLike | SavedStatistics]) -> SavedStatistics:
    """The statistics of all the sources' samples. They must be of one model, and share no sample."""
    total, seen = Statistics(), DataProfile()
    shards: list[tuple[Shard, str]] = []
    labels = [f"statistics {i}" if isinstance(x, SavedStatistics) else str(x) for i, x in enumerate(sources)]
    every = list(zip(map(read_stats, sources), labels, strict=True))
    if not every:
        raise Error("got no statistics, expected at least one file")
    first, first_label = every[0]
    # A file with no hash of the structure agrees with any, so the others are compared with one that has it.
    known, known_label = next((pair for pair in every if pair[0].structure is not None), every[0])
    for stats, label in every:
        if stats.fingerprint != known.fingerprint or stats.structure not in (None, known.structure):
            raise Error(f"{label} is of another model than {known_label}. Merge only statistics of one model")
        if stats.statistics.histograms.keys() != first.statistics.histograms.keys():
            raise Error(
                f"{label} holds other tensors than {first_label}. Give --all-tensors to every shard, or to none"
            )
        for shard in stats.shards:
            if twin := next((name for other, name in shards if shard.overlaps(other)), None):
                raise Error(
                    f"{label}: the samples of shard {shard.index}/{shard.count} are in {twin} too. Give each once"
                )
            shards.append((shard, label))
        total.merge(stats.statistics)
        seen.merge(DataProfile.between(stats.shapes))
    read = [path for one, _ in every for path in one.files_read]
    merged = [shard for shard, _ in shards]
    return SavedStatistics(known.fingerprint, merged, total, seen.shapes, read, structure=known.structure)


def _stats_of(header: dict[str, Any], counts: Any, path: Path) -> SavedStatistics:
    shards, start = [Shard(**shard) for shard in header["parts"]], 0
    statistics = Statistics(sum(shard.samples for shard in shards))
    for name, (low, high, zeros, first_bin, length) in header["histograms"].items():
        ends = (math.inf, -math.inf) if low is None else (float(low), float(high))
        statistics.histograms[name] = Histogram(*ends, int(zeros), int(first_bin), counts[start : start + length])
        start += length
    if start != len(counts):
        raise ValueError("its counts do not match its header")
    statistics.magnitudes = {name: math.inf if x is None else float(x) for name, x in header["magnitudes"].items()}
    return SavedStatistics(header["model"], shards, statistics, header["shapes"], [path], 0, header.get("structure"))
