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

FORMAT = "onnxq-statistics"
VERSION = 1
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
        """Whether two shards share samples. Shards take turns, so those of two splits meet where their indices do."""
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
        """The shards, each as "index/count", that would complete the data."""
        present = {(shard.origin, shard.index, shard.count) for shard in self.shards}
        splits = {(shard.origin, shard.count) for shard in self.shards}
        origins = {shard.origin for shard in self.shards}
        if len(origins) < len(splits):  # split in several ways, which may still cover it all
            return []
        missing = []
        for origin, count in sorted(splits):
            missing += [f"{index}/{count}" for index in range(1, count + 1) if (origin, index, count) not in present]
        return missing

    def is_of(self, source: Model) -> bool:
        """Whether they were measured on this model."""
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
        magnitudes = sorted(self.statistics.magnitudes.items())
        header = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.fingerprint,
            "structure": self.structure,
            "parts": sorted((asdict(shard) for shard in self.shards), key=lambda shard: list(shard.values())),
            "shapes": self.shapes,
            "histograms": {name: _histogram_entry(histogram) for name, histogram in histograms.items()},
            "magnitudes": {name: value if math.isfinite(value) else None for name, value in magnitudes},
        }
        counts = np.concatenate([np.zeros(0, np.int64), *(histogram.counts for histogram in histograms.values())])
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
    if not sources:
        raise Error("got no statistics, expected at least one file")
    parts = [_Part(read_stats(source), _label(source, index)) for index, source in enumerate(sources)]
    # A file with no hash of the structure agrees with any, so the others are compared with one that has it.
    reference = next((part for part in parts if part.stats.structure is not None), parts[0])
    total = Statistics()
    profile = DataProfile()
    shard_labels: dict[Shard, str] = {}
    for part in parts:
        _require_same_model(part, reference)
        _require_same_tensors(part, parts[0])
        for shard in part.stats.shards:
            _require_new_samples(shard, part.label, shard_labels)
            shard_labels[shard] = part.label
        total.merge(part.stats.statistics)
        profile.merge(DataProfile.between(part.stats.shapes))
    return SavedStatistics(
        fingerprint=reference.stats.fingerprint,
        shards=list(shard_labels),
        statistics=total,
        shapes=profile.shapes,
        files_read=[path for part in parts for path in part.stats.files_read],
        structure=reference.stats.structure,
    )


@dataclass(frozen=True)
class _Part:
    """Statistics that are being merged, and what messages call them."""

    stats: SavedStatistics
    label: str


def _label(source: PathLike | SavedStatistics, index: int) -> str:
    return f"statistics {index}" if isinstance(source, SavedStatistics) else str(source)


def _require_same_model(part: _Part, reference: _Part) -> None:
    same_structure = part.stats.structure in (None, reference.stats.structure)
    if part.stats.fingerprint != reference.stats.fingerprint or not same_structure:
        raise Error(f"{part.label} is of another model than {reference.label}. Merge only statistics of one model")


def _require_same_tensors(part: _Part, first: _Part) -> None:
    if part.stats.statistics.histograms.keys() != first.stats.statistics.histograms.keys():
        raise Error(
            f"{part.label} holds other tensors than {first.label}. Give --all-tensors to every shard, or to none"
        )


def _require_new_samples(shard: Shard, label: str, earlier: dict[Shard, str]) -> None:
    for other, other_label in earlier.items():
        if shard.overlaps(other):
            raise Error(
                f"{label}: the samples of shard {shard.index}/{shard.count} are in {other_label} too. Give each once"
            )


def _histogram_entry(histogram: Histogram) -> list[Any]:
    """A histogram without its counts, as the header holds it. JSON has no infinity for the ends of an empty one."""
    low = histogram.low if histogram.total else None
    high = histogram.high if histogram.total else None
    return [low, high, histogram.zeros, histogram.first_bin, len(histogram.counts)]


def _stats_of(header: dict[str, Any], counts: Any, path: Path) -> SavedStatistics:
    shards = [Shard(**shard) for shard in header["parts"]]
    statistics = Statistics(sum(shard.samples for shard in shards))
    start = 0
    for name, (low, high, zeros, first_bin, length) in header["histograms"].items():
        if low is None:
            low = math.inf
            high = -math.inf
        own_counts = counts[start : start + length]
        statistics.histograms[name] = Histogram(float(low), float(high), int(zeros), int(first_bin), own_counts)
        start += length
    if start != len(counts):
        raise ValueError("its counts do not match its header")
    for name, magnitude in header["magnitudes"].items():
        statistics.magnitudes[name] = math.inf if magnitude is None else float(magnitude)
    return SavedStatistics(
        fingerprint=header["model"],
        shards=shards,
        statistics=statistics,
        shapes=header["shapes"],
        files_read=[path],
        structure=header.get("structure"),
    )
