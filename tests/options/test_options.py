"""An option that is given wins, is refused, or gets a warning and is not recorded."""

import copy
import json
import pickle
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import Recipe
from onnxq.cli import main
from onnxq.graph.load import load
from onnxq.options.applicability import AFTER_PLANNING, BEFORE_PLANNING
from onnxq.options.job import Job
from onnxq.options.resolve import resolve
from onnxq.options.settings import Settings
from onnxq.pipeline import preparation
from tests.helpers import PLAIN, cli, constants, error_db, float_layers, quantize, rows, scales
from tests.nets import cnn, mlp, normal, sentences, transformer

MODEL, DATA = mlp(), normal(32, 32)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@cache
def first(**options):
    return quantize(MODEL, DATA, **PLAIN | options)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.save("d.npy", DATA)


def only_warning(result):
    """Beside the one that a refined table gets with no samples."""
    (warning,) = (warning for warning in result.summary.warnings if "could not be redone" not in warning)
    return warning


def unchanged(recipe):
    return recipe


@pytest.mark.parametrize(
    "carry",
    [unchanged, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: replace(x, remainder="fp32")],
    ids=["itself", "copied", "pickled", "replaced"],
)
def test_a_given_default_differs_from_none_given(carry):
    table = first(target="onnxruntime").table
    assert onnxq.quantize(MODEL, None, carry(Recipe()), scales=table).model.graph == (
        first(target="onnxruntime").model.graph
    )
    for given in (Recipe(target="tensorrt"), replace(Recipe(), target="tensorrt"), Recipe(**Settings().to_json())):
        assert carry(given) == carry(given) != carry(Recipe())
        with pytest.raises(onnxq.Error, match=r"made for the target 'onnxruntime'.*Use --target onnxruntime"):
            onnxq.quantize(MODEL, None, carry(given), scales=table)


def test_every_option_has_a_default_a_flag_and_rules_that_name_real_options():
    options = [field.name for field in fields(Recipe)]
    assert options == [field.name for field in fields(Settings)]
    assert not any(asdict(Recipe()).values())
    flags = {parameter.name for parameter in main.commands["quantize"].params}
    assert set(options) - flags == {"set_aside", "overrides"}
    assert {option for rule in (*BEFORE_PLANNING, *AFTER_PLANNING) for option in rule.options} <= set(options)


def test_a_job_makes_no_recipe_and_prepares_once(monkeypatch):
    table, recipe = first().table, Recipe(method="max", overrides=[{"nodes": "fc1", "amax": 2.0}])
    made, prepared, prepare = [], [], preparation.prepare
    monkeypatch.setattr(preparation, "prepare", lambda *arguments: prepared.append(1) or prepare(*arguments))
    onnxq.quantize(MODEL, DATA, recipe, scales=table)
    monkeypatch.setattr(Recipe, "__post_init__", lambda self: made.append(self))
    onnxq.quantize(MODEL, DATA, recipe)
    assert (len(made), len(prepared)) == (0, 2)


def test_equal_recipes_give_equal_models():
    plain, named = Recipe(refine="none"), Recipe(refine="none", percentile=99.99)
    recipes = [plain, named, replace(Recipe(), refine="none"), replace(plain, percentile=99.99), copy.copy(named)]
    recipes += [Recipe(**asdict(plain)), Recipe(**asdict(named)), Recipe(refine="none", remainder=None)]
    assert len(set(recipes)) == 2
    models = {}
    for recipe in recipes:
        model = onnxq.quantize(MODEL, DATA, recipe).model
        assert models.setdefault(recipe, model) == model
    assert models[plain].graph != models[named].graph


def test_a_target_from_a_flag_or_a_file_wins_or_is_refused(files):
    first(target="onnxruntime", asymmetric=True).save("ort.onnx")
    first(target="tensorrt8").save("old.onnx")
    Path("target.toml").write_text('target = "tensorrt"')
    Path("other.toml").write_text('remainder = "fp32"')
    for given in ("--target tensorrt", "--recipe target.toml", "--recipe other.toml --target tensorrt"):
        assert "made for the target 'onnxruntime'" in cli("quantize m.onnx --scales ort.scales.json", given, status=2)
        cli("quantize m.onnx --scales old.scales.json -o o.onnx", given)
        assert onnx.load("o.onnx").graph == first().model.graph
    cli("quantize m.onnx --scales ort.scales.json --recipe other.toml -o o.onnx")
    assert onnx.load("o.onnx").graph == onnx.load("ort.onnx").graph


def test_given_defaults_win_over_a_table_when_weights_are_refreshed():
    table, weight = first(weight_bits=5, per_tensor_weights=True).table, np.abs(constants(MODEL)["w0"])
    refreshed = quantize(MODEL, scales=table, refresh_weight_scales=True)
    assert scales(refreshed, "weight")["w0"] == pytest.approx(weight.max() / 15)
    refreshed = quantize(MODEL, scales=table, refresh_weight_scales=True, weight_bits=8, per_tensor_weights=False)
    assert scales(refreshed, "weight")["w0"] == pytest.approx(weight.max(1) / 127)
    assert not refreshed.summary.warnings


@pytest.mark.parametrize(
    ("options", "start", "fix"),
    [
        ({"weight_bits": 5}, "--weight-bits 5", "Add --refresh-weight-scales"),
        ({"per_tensor_weights": True}, "--per-tensor-weights", "Add --refresh-weight-scales"),
        ({"weight_scale": "mse"}, "--weight-scale mse", "Add --refresh-weight-scales"),
        ({"method": "kl"}, "--method kl", "no --scales"),
        ({"method": "auto"}, "--method auto", "no --scales"),
        ({"percentile": 99}, "--percentile 99", "no --scales"),
        ({"activation_bits": 6}, "--activation-bits 6", "no --scales"),
        ({"asymmetric": True}, "--asymmetric", "no --scales"),
        ({"quantize_tensor": ["fc0_out"]}, "--quantize-tensor 'fc0_out'", "no scale for it"),
        ({"overrides": [{"op": "Gemm", "method": "kl"}]}, "method in the override for op = 'Gemm'", "no --scales"),
        ({"overrides": [{"nodes": "fc1", "weight_bits": 4}]}, "weight_bits in the override for nodes = 'fc1'", "Add"),
        ({"overrides": [{"tensor": "y", "amax": 2}]}, "amax in the override for tensor = 'y'", "matches no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_table_has_frozen_gets_a_warning_and_is_not_recorded(options, start, fix):
    made = first(target="onnxruntime")
    result = quantize(MODEL, scales=made.table, target="onnxruntime", **options)
    assert only_warning(result).startswith(f"{start} does nothing: ") and fix in only_warning(result)
    assert (result.model.graph, result.table) == (made.model.graph, made.table)


def test_a_table_keeps_its_float_layers_against_include():
    result = quantize(MODEL, scales=first(exclude="fc1").table, include="fc1")
    assert only_warning(result).startswith("--include 'fc1' does nothing")
    assert (set(float_layers(result)), result.table["recipe"]["include"]) == ({"fc1"}, [])


def test_the_options_that_made_a_table_get_no_warning():
    options = {"method": "percentile", "percentile": 99.5, "weight_bits": 6, "quantize_tensor": ["fc0_out"]}
    options |= {"remainder": "fp32", "overrides": [{"tensor": "x", "amax": 3.0}, {"nodes": "fc2", "weight_bits": 7}]}
    made = quantize(MODEL, DATA, **options)
    for again in (quantize(MODEL, scales=made.table), quantize(MODEL, scales=made.table, **options)):
        assert (again.summary.warnings, again.table, again.model.graph) == ([], made.table, made.model.graph)


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}], ids=str)
def test_a_table_read_out_of_a_model_tells_the_width_by_its_rows(options):
    made = first(target="onnxruntime", weight_bits=4)
    result = quantize(MODEL, scales=onnxq.table(made.model), target="onnxruntime", **options)
    assert error_db(made.model, result, DATA) > 100 and not result.summary.warnings


def test_amax_wins_over_a_table_and_adds_to_its_overrides():
    made = quantize(MODEL, DATA, overrides=[{"tensor": "x", "amax": 3.0}, {"nodes": "fc2", "amax": 9.0}], **PLAIN)
    rows(made)["relu2_out"]["scale"] = 0.125  # an edit by hand wins over the amax that the table was made with
    overrides = [{"tensor": "x", "amax": 5.0}, {"tensor": "fc0_out", "amax": 8.0, "quantize": True}]
    result = quantize(MODEL, scales=made.table, overrides=overrides)
    assert scales(result) == pytest.approx(scales(made) | {"x": 5 / 127, "fc0_out": 8 / 127})
    assert result.table["recipe"]["overrides"] == made.table["recipe"]["overrides"] + overrides
    assert not result.summary.warnings and error_db(MODEL, result, DATA) > 25


def test_a_cache_leaves_the_weights_to_the_options_and_amax_fills_its_gaps(tmp_path):
    (tmp_path / "c").write_text("TRT-8601-EntropyCalibration2\nx: 3d000000\nrelu1_out: 3d800000\n")
    result = quantize(MODEL, scales=tmp_path / "c", weight_bits=6, overrides=[{"nodes": "fc2", "amax": 8.0}])
    assert scales(result) == pytest.approx({"x": 1 / 32, "relu1_out": 1 / 16, "relu2_out": 8 / 127})
    assert scales(result, "weight")["w0"] == pytest.approx(np.abs(constants(MODEL)["w0"]).max(1) / 31)
    assert not result.summary.warnings


def test_quantize_tensor_takes_its_scale_from_a_table_of_all_tensors():
    result = quantize(MODEL, scales=first(all_tensors=True).table, quantize_tensor="fc0_out")
    assert result.model.graph == first(quantize_tensor="fc0_out").model.graph
    assert not result.summary.warnings


def test_a_method_with_a_table_is_for_the_rows_that_all_tensors_adds():
    result = quantize(MODEL, DATA, scales=first().table, method="mse", all_tensors=True)
    assert "applies only to the rows that --all-tensors adds" in only_warning(result)
    assert (rows(result)["x"]["method"], rows(result)["fc0_out"]["method"]) == ("max", "mse")
    result = quantize(MODEL, DATA, scales=first(all_tensors=True).table, method="mse", all_tensors=True)
    assert only_warning(result).startswith("--method mse does nothing") and result.table["recipe"]["method"] == "max"


@pytest.mark.parametrize("per_tensor", [False, True])
def test_an_unused_option_does_not_change_what_is_folded(per_tensor):
    table = quantize(cnn(), normal(16, 3, 8, 8), per_tensor_weights=per_tensor, refine="fast").table
    result = quantize(cnn(), scales=table, per_tensor_weights=not per_tensor)
    assert "does nothing" in only_warning(result) and result.model == quantize(cnn(), scales=table).model


def test_options_for_a_tensor_that_the_table_smooths():
    model, table = transformer(), quantize(transformer(), sentences(16)).table
    frozen, smoothed = quantize(model, scales=table), next(x["tensor"] for x in table["rewrites"] if x["folded"])
    for options, reason in (
        ({"overrides": [{"tensor": smoothed, "amax": 2.0}]}, "smooths or centres"),
        ({"overrides": [{"nodes": "query", "amax": 2.0}]}, "smooths or centres"),
        ({"quantize_tensor": smoothed}, "does nothing"),
    ):
        result = quantize(model, scales=table, **options)
        assert reason in only_warning(result)
        assert (result.model, result.table) == (frozen.model, frozen.table)


@pytest.mark.parametrize(
    ("option", "value", "method"),
    [("percentile", 90.0, "percentile"), ("kl_variant", "tvm", "kl"), ("global_scale", 2.0, "global")],
)
def test_an_option_without_its_method(option, value, method):
    for given in (value, getattr(Settings, option)):
        result = quantize(MODEL, DATA, **PLAIN, **{option: given})
        assert only_warning(result).endswith(f"Add --method {method}")
        assert result.table == first().table
        assert onnxq.plan(MODEL, Recipe(**PLAIN, **{option: given})).warnings == result.summary.warnings
    for using in ({"method": method}, {"method": "max", "overrides": [{"tensor": "x", "method": method}]}):
        result = quantize(MODEL, DATA, **using, **{option: value})
        assert (result.summary.warnings, result.table["recipe"][option]) == ([], value)


def test_a_percentile_under_auto_acts_only_without_refinement():
    assert "Add --method percentile" in only_warning(quantize(MODEL, DATA, percentile=90))
    result = quantize(MODEL, DATA, percentile=90, refine="none")
    assert scales(result)["x"] == pytest.approx(np.percentile(np.abs(DATA), 90) / 127, rel=0.02)
    assert not result.summary.warnings


def test_an_override_that_reaches_no_quantizer():
    result = quantize(MODEL, DATA, overrides=[{"op": "Relu", "amax": 1.0, "weight_bits": 5}], **PLAIN)
    assert [warning.split()[0] for warning in result.summary.warnings] == ["weight_bits", "amax"]
    assert result.table == first().table


@pytest.mark.parametrize(
    "options",
    [
        *({"method": "kl"}, {"weight_bits": 5}, {"refine": "fast"}, {"remainder": "fp16"}, {"exclude": "fc1"}),
        {"overrides": [{"nodes": "fc1", "amax": 1.0}]},
        {"overrides": [{"tensor": "x", "quantize": False}]},
    ],
    ids=str,
)
def test_options_on_a_model_that_has_all_its_scales(options):
    result = quantize(first().model, DATA, **options)
    assert "does nothing" in only_warning(result)
    assert result.model == first().model
    recorded = result.table["recipe"]
    assert all(recorded[key] not in (value, [value]) for key, value in options.items())


@pytest.mark.parametrize(
    "flags", ["", "--percentile 99.9", "--method max --kl-variant tvm", "--scales t.scales.json --weight-bits 6"]
)
def test_rebuilding_from_a_written_recipe_gets_no_warning(files, flags):
    first(method="percentile", percentile=99.9, weight_bits=7).save("t.onnx")
    assert ("does nothing" in cli("quantize m.onnx --data d.npy --min-sqnr 10 -o a.onnx", flags)) == bool(flags)
    rebuild = f"quantize m.onnx --data d.npy --recipe a.recipe.toml {'--scales t.scales.json' * ('--scales' in flags)}"
    # Only an option that may yet matter stays in the recipe, and so gets its remark again.
    rebuilt = cli(rebuild, "-o b.onnx")
    assert rebuilt.count("does nothing") == rebuilt.count("most likely does nothing") == ("--percentile" in flags)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    assert "--global-scale 3.0 does nothing" in cli(rebuild, "--global-scale 3")


def test_a_released_recipe_gets_no_warning():
    recipe = Recipe.load(FIXTURES / "v1.recipe.toml")
    assert not onnxq.quantize(FIXTURES / "model.onnx", None, recipe, stats=FIXTURES / "v1.stats").summary.warnings


def test_options_that_a_command_has_no_use_for():
    recipe = Recipe(refresh_weight_scales=True, all_tensors=True, remainder="fp16")
    resolved = resolve(recipe, Job(command="sensitivity", source=load(MODEL), has_data=True))
    settled, warnings = resolved.settings, resolved.warnings
    assert [warning.split()[0] for warning in warnings] == ["--refresh-weight-scales", "--all-tensors", "--remainder"]
    assert (settled.remainder, "--scales" in "".join(warnings)) == ("fp32", False)
    assert onnxq.plan(MODEL, recipe).warnings == ["--refresh-weight-scales does nothing: `plan` applies no table"]
    assert len(onnxq.plan(MODEL, Recipe(overrides=[{"op": "Relu", "amax": 1.0}])).warnings) == 1
    assert only_warning(quantize(MODEL, method="global", set_aside=True)).startswith("set_aside = true does nothing")
    with pytest.raises(onnxq.Error, match="Drop it, or apply a table with `onnxq quantize --scales`"):
        quantize(MODEL, DATA, refresh_weight_scales=True)


def test_numpy_scalars_are_written_as_plain_values(files):
    override = {"nodes": np.str_("fc1"), "amax": np.float32(6), "weight_bits": np.uint8(7), "quantize": np.True_}
    options = {"method": np.str_("percentile"), "percentile": np.float64(99.5), "weight_bits": np.int64(6)}
    options |= {"per_tensor_weights": np.True_, "exclude": np.array(["fc2"]), "include": [np.str_("fc0")]}
    plain = {"method": "percentile", "percentile": 99.5, "weight_bits": 6, "per_tensor_weights": True}
    plain |= {"exclude": ["fc2"], "include": ["fc0"]}
    plain |= {"overrides": [{"nodes": "fc1", "amax": 6.0, "weight_bits": 7, "quantize": True}]}
    recipe = Recipe(**options, overrides=[override])
    assert repr(recipe) == repr(Recipe(**plain))
    onnxq.quantize(MODEL, DATA, recipe, min_sqnr=5).save("a.onnx")
    assert plain.items() <= json.loads(Path("a.scales.json").read_text())["recipe"].items()
    assert Recipe.load("a.recipe.toml", exclude=np.array(["fc0"])).exclude == ("fc2", "fc0")
    for wrong in ({"weight_bits": np.float32(6.5)}, {"percentile": np.float32("nan")}, {"asymmetric": np.int64(1)}):
        with pytest.raises(onnxq.Error, match=next(iter(wrong))):
            Recipe(**wrong)


def test_a_flag_at_its_default_wins_beside_a_written_recipe(files):
    cli("quantize m.onnx --data d.npy --min-sqnr 10 -o a.onnx")
    cli("quantize m.onnx --data d.npy --recipe a.recipe.toml --min-sqnr 10 --max-float 5 -o b.onnx")
    assert [json.loads(Path(f"{x}.scales.json").read_text())["recipe"]["max_float"] for x in "ab"] == [0, 5]
    first(format="fp8").save("fp8.onnx")
    refusal = cli("quantize m.onnx --data d.npy --recipe a.recipe.toml --scales fp8.scales.json", status=2)
    assert "got --format int8" in refusal


def test_one_narrow_weight_in_a_table_does_not_narrow_the_refreshed_ones():
    made = quantize(MODEL, DATA, target="onnxruntime", overrides=[{"nodes": "fc0", "weight_bits": 4}], **PLAIN)
    result = quantize(MODEL, scales=onnxq.table(made.model), refresh_weight_scales=True)
    assert {row["bits"] for row in result.table["tensors"] if row["kind"] == "weight" and row["dtype"] != "int32"} == {
        8
    }


def test_sensitivity_warns_of_what_it_never_reads_in_any_format():
    recipe = Recipe(format="int4", all_tensors=True, remainder="fp32", overrides=[{"nodes": "fc0", "format": "fp16"}])
    resolved = resolve(recipe, Job(command="sensitivity", source=load(MODEL), has_data=True))
    assert resolved.warnings == ("--all-tensors does nothing: `sensitivity` uses no table",)
