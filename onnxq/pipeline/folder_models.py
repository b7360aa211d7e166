"""The models of a folder, loaded, and what the jobs on an encoder and a decoder have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.options import Data
from onnxq.data.samples import Samples
from onnxq.data.text.tokenizer import TokenizerFile
from onnxq.errors import Error
from onnxq.evaluation.compare import with_layer_counts
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.generation import Decode, compare_generation
from onnxq.evaluation.input_checks import with_inputs
from onnxq.evaluation.verdict import with_least_verdict, with_verdict
from onnxq.graph.ir import Model
from onnxq.model_folder.generation_settings import GenerationSettings
from onnxq.model_folder.layout import FolderLayout
from onnxq.passes.half_rounding import with_half_rounding
from onnxq.passes.prepare import runnable
from onnxq.results.comparison import Comparison
from onnxq.results.speed import Speed
from onnxq.runtime.generating import FollowingRunner, Generator
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import PlainBackend, Runtime
from onnxq.speed.stopwatch import RunnerTimer
from onnxq.speed.turns import speed_of

_NO_BUDGET = "Quantize with --min-sqnr, which each of the two models must then keep, or with a larger --max-float."


@dataclass(frozen=True)
class FolderModels:
    """What a folder holds."""

    layout: FolderLayout
    encoder: Model | None
    main: Model
    """The one model, or the decoder. If that comes as one file for the first step and one for the others, both."""

    @property
    def models(self) -> list[Model]:
        return [self.main] if self.encoder is None else [self.encoder, self.main]

    @property
    def files(self) -> list[Path]:
        return [path for model in self.models for path in model.files]

    def data_of(self, source: Any) -> Data | None:
        """The user's data, with the folder's tokenizer or preprocessor."""
        return self.layout.settings.applied_to(source, self.models[0])

    @cached_property
    def generation(self) -> GenerationSettings:
        return GenerationSettings.of(self.layout.settings)

    def encoder_samples(self, data: Data, runtime: Runtime) -> Samples:
        assert self.encoder is not None
        if (data.batch_size or 1) > 1 or data.state:
            raise Error("an encoder and a decoder generate for one sample at a time. Drop --batch-size and --state")
        self.decoding(data)  # so that a missing library is named before the work, and not after it
        return open_samples(data, runnable(self.encoder), runtime, repeated=True)

    def generator(self, runtime: Runtime, settings: GenerationSettings | None = None) -> Generator:
        """With exact arithmetic, in which FP16 rounds as on a GPU."""
        encoder, decoder = (with_half_rounding(runnable(model), runtime) for model in self.models)
        return Generator(encoder, decoder, settings or self.generation, runtime)

    def decoding(self, data: Data) -> Decode:
        """From tokens to text. Without a tokenizer, each token stands as its number."""
        path = self.layout.settings.tokenizer if data.tokenizer is None else Path(data.tokenizer)
        if path is not None:
            return TokenizerFile(path).whole.decode
        settings = self.generation
        return lambda ids: " ".join(str(token) for token in ids[len(settings.prompt) :] if token not in settings.ends)


def judged_together(
    fp32: FolderModels, other: FolderModels, batches: Iterable[Batch], samples: Sequence[Samples], runtime: Runtime
) -> Comparison:
    """The figures of the second folder's texts, with no verdict yet. The batches are among the last of `samples`."""
    generators = fp32.generator(runtime), other.generator(runtime, fp32.generation)
    result = compare_generation(*generators, batches, fp32.decoding(samples[-1].data))
    del generators
    result = with_inputs(result, runnable(fp32.models[0]), samples, samples[-1].peek(1)[0], runtime)
    return replace(with_layer_counts(result, *other.models), notes=result.notes + fp32.generation.notes)


def with_generation_verdict(result: Comparison, gates: Gates, min_verdict: str | None, origin: str) -> Comparison:
    """The result with its verdict. No search can go by the score of two models, so the advice differs."""
    result = with_least_verdict(with_verdict(result, gates, origin), min_verdict, gates)
    return replace(result, next_step=_NO_BUDGET) if result.next_step.startswith("Quantize with") else result


def timed_together(
    fp32: FolderModels, other: FolderModels, batches: Sequence[Batch], runtime: Runtime, seconds: float
) -> Speed:
    """The time of generating FP32's texts from end to end, in plain sessions."""
    backend = PlainBackend(runtime, never_cut=True)
    runners = []
    for folder in (fp32, other):
        encoder, decoder = map(runnable, folder.models)
        runners.append(FollowingRunner(Generator(encoder, decoder, fp32.generation, backend)))
    baseline, runner = runners
    timer = RunnerTimer(baseline, [baseline.with_own_text(batch) for batch in batches])
    times = timer.times(runner, timer.batches, seconds)
    return speed_of(times, runtime="onnxruntime", device=runtime.provider, baseline="fp32", batch_size=1)
