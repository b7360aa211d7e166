"""The job of `quantize` for a folder. An encoder and a decoder are each quantized alone, and then judged together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.dims import dims_of_each
from onnxq.data.disk_cache import DiskCache
from onnxq.data.options import Data
from onnxq.data.profile import DataProfile
from onnxq.data.samples import FEW, Samples, Selection, spread
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.gates import Gates
from onnxq.graph.ir import Model
from onnxq.options.recipe import Recipe, given_options
from onnxq.options.settings import Settings
from onnxq.passes.plan.selection import only_matching, require_matches
from onnxq.pipeline.folder_files import WrittenModel, joint_summary, written_models
from onnxq.pipeline.folder_models import FolderModels, judged_together, timed_together, with_generation_verdict
from onnxq.pipeline.quantize import Outcome, quantize
from onnxq.pipeline.recording import decoder_feeds
from onnxq.pipeline.request import Request
from onnxq.results.details import ReportDetails
from onnxq.runtime.generating import DecoderInputs
from onnxq.runtime.ort_backends import Runtime
from onnxq.targets import target_named

Feeds = Iterable[Mapping[str, Any]]

_SET_ASIDE_ONE_IN = 4  # one sample gives the layers many rows, and the score only one text
_MOST_SET_ASIDE = 64
_TIMED_SAMPLES = 2
_TIMING_SECONDS = 2.0
_NAME_OPTIONS = ("exclude", "include", "exclude_op", "quantize_tensor", "overrides")


@dataclass(frozen=True)
class FolderOutcome:
    """A quantized folder."""

    main: Outcome
    """Of its one model or its decoder, with the summary of the whole."""
    models: dict[str, WrittenModel]
    """By their paths inside the folder."""


@dataclass(frozen=True)
class _SampleSplit:
    samples: list[Samples]
    calibrating: Iterable[Batch]
    judging: Iterable[Batch]
    origin: str

    @property
    def mask(self) -> str | None:
        return self.samples[0].mask if self.samples else None

    def few_held_out(self) -> list[Batch]:
        """For the figures of each model alone."""
        return [] if self.origin == "calibration" else list(islice(self.judging, FEW))


@dataclass(frozen=True)
class _Recording:
    """Each model's feeds for some samples, or None for no samples."""

    encoder: Feeds | None = None
    decoder: Feeds | None = None


def quantize_folder(folder: FolderModels, request: Request) -> FolderOutcome:
    """`request` is for the folder's main model."""
    request = replace(request, data=folder.data_of(request.data), eval_data=folder.data_of(request.eval_data))
    if folder.encoder is not None:
        return _quantize_together(folder, request)
    outcome = quantize(request)
    return FolderOutcome(outcome, written_models(folder.layout, None, outcome, profiles={}))


def _quantize_together(folder: FolderModels, request: Request) -> FolderOutcome:
    assert folder.encoder is not None
    runtime = request.executor.runtime
    encoder_recipe, decoder_recipe = _recipe_of_each(folder.models, _with_preference(request.recipe, folder.encoder))
    given_dims = request.dim or getattr(request.data or request.eval_data, "dim", None)
    encoder_dims, decoder_dims = dims_of_each(folder.models, given_dims)
    split = _split_samples(folder, request)

    # Record what each model reads when FP32 generates, and quantize it on that.
    calibrating = _recorded(folder, split.calibrating, runtime)
    held_out = _recorded(folder, split.few_held_out(), runtime)
    encoder_recipe = replace(encoder_recipe, output_mask=split.mask)
    if split.samples:
        decoder_recipe = replace(decoder_recipe, judge_output=[DecoderInputs(folder.main).logits])
    encoder_request = replace(request, model=folder.encoder, recipe=encoder_recipe, dim=encoder_dims)
    decoder_request = replace(request, model=folder.main, recipe=decoder_recipe, dim=decoder_dims)
    encoder = _quantize_part(encoder_request, calibrating.encoder, held_out.encoder)
    decoder = _quantize_part(decoder_request, calibrating.decoder, held_out.decoder)
    models = written_models(folder.layout, encoder, decoder, _profiles_by_branch(calibrating.decoder or ()))
    summary = joint_summary(folder.layout, encoder.summary, decoder.summary)

    # Judge and time them as a user runs them.
    if split.samples:
        quantized = replace(folder, encoder=encoder.model, main=decoder.model)
        comparison = judged_together(folder, quantized, split.judging, split.samples, runtime)
        min_verdict = request.min_verdict or ("bad" if request.gates else None)  # each model has met the budget
        comparison = with_generation_verdict(comparison, Gates(), min_verdict, split.origin)
        calibrated = sum(1 for _ in split.calibrating)
        summary = replace(summary, comparison=comparison, judged_on=split.origin, calibration_samples=calibrated)
        if not target_named(summary.target).is_tensorrt:
            timed = list(islice(split.judging, _TIMED_SAMPLES))
            cpu = Runtime(op_libraries=runtime.op_libraries)
            summary = replace(summary, speed=timed_together(folder, quantized, timed, cpu, _TIMING_SECONDS))

    files = [path for samples in split.samples for path in samples.files]
    details = partial(ReportDetails, [*encoder.table.rows, *decoder.table.rows])
    return FolderOutcome(replace(decoder, summary=summary, details=details, files_read=folder.files + files), models)


def _with_preference(recipe: Recipe, encoder: Model) -> Recipe:
    """A text from a text has many near ties, each of which changes the words after it. A transcript has few."""
    settings = Settings(**given_options(recipe))
    is_cpu_int8 = not target_named(settings.target).is_tensorrt and settings.format == "int8"
    reads_tokens = all(tensor.dtype is not None and tensor.dtype.kind in "biu" for tensor in encoder.graph.inputs)
    return replace(recipe, prefer="accuracy") if recipe.prefer is None and is_cpu_int8 and reads_tokens else recipe


def _recipe_of_each(models: Sequence[Model], recipe: Recipe) -> list[Recipe]:
    """Each with the patterns and names that match in its model. One that matches in none is refused."""
    settings = Settings(**given_options(recipe))
    unmatched: dict[str, Any] = {option: getattr(settings, option) for option in _NAME_OPTIONS}
    recipes = []
    for model in models:
        own = only_matching(model, settings)
        matched: dict[str, Any] = {option: list(getattr(own, option)) for option in _NAME_OPTIONS}
        recipes.append(replace(recipe, **matched))
        for option, entries in unmatched.items():
            unmatched[option] = [entry for entry in entries if entry not in matched[option]]
    require_matches(models[-1], replace(settings, **unmatched))
    return recipes


def _split_samples(folder: FolderModels, request: Request) -> _SampleSplit:
    """The encoder's samples. Without evaluation samples, some are set aside, by their content."""
    given = [data for data in (request.data, request.eval_data) if data is not None]
    samples = [folder.encoder_samples(replace(data, dim=()), request.executor.runtime) for data in given]
    if request.data is None:
        return _SampleSplit(samples, [], next(iter(samples), []), "evaluation")
    calibration = samples[0]
    calibration.sort_by_content()
    if request.eval_data is not None:
        return _SampleSplit(samples, calibration, samples[1], "evaluation")

    total = calibration.run_count()
    aside = spread(total, min(total // _SET_ASIDE_ONE_IN, _MOST_SET_ASIDE))
    if len(aside) < 2:  # so few that calibration needs them all
        return _SampleSplit(samples, calibration, calibration, "calibration")
    others = calibration.selected(Selection(without=frozenset(aside)))
    return _SampleSplit(samples, DiskCache(others), DiskCache(calibration.selected(Selection(aside))), "set aside")


def _recorded(folder: FolderModels, batches: Iterable[Batch], runtime: Runtime) -> _Recording:
    if next(iter(batches), None) is None:
        return _Recording()
    return _Recording(
        encoder=DiskCache(batch.feed for batch in batches).filled(),
        decoder=DiskCache(decoder_feeds(folder.generator(runtime), batches)).filled(),
    )


def _quantize_part(request: Request, calibrating: Feeds | None, held_out: Feeds | None) -> Outcome:
    """One of the two models, on recorded feeds in place of the user's data."""
    request = replace(
        request,
        data=None if calibrating is None else Data(calibrating, dim=request.dim),
        eval_data=None if held_out is None else Data(held_out, dim=request.dim),
        criteria=Criteria(gates=request.gates),
        min_verdict="bad",
        is_part=True,
    )
    return quantize(request)


def _profiles_by_branch(feeds: Feeds) -> dict[bool, DataProfile]:
    """The shapes of the decoder's feeds, by whether they have a cache."""
    profiles: dict[bool, DataProfile] = {}
    for feed in feeds:
        has_cache = any(values.ndim == 4 and values.size for values in feed.values())
        profiles.setdefault(has_cache, DataProfile()).note(Batch(dict(feed), 1, 0, ""))
    return profiles
