"""An encoder and a decoder are quantized from a folder into a folder, and judged by what they generate."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer

import onnxq
from onnxq.evaluation.tasks.words import edit_distance, words_of
from onnxq.model_folder.generation_settings import GenerationSettings
from onnxq.model_folder.settings import FolderSettings
from tests.helpers import cli, constants, layer_formats, run, sqnr
from tests.model_folder.exports import FILES, VOCABULARY, WIDTH, generated, save_export, sentences
from tests.nets import normal

SEEN, UNSEEN = sentences(24, 0), sentences(20, 1)
CPU = onnxq.Recipe(target="onnxruntime")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_export(tmp_path_factory.mktemp("export") / "small")


@pytest.fixture(scope="module")
def quantized(source):
    (source.parent / "seen.txt").write_text("\n".join(SEEN))
    before = {path: path.read_bytes() for path in source.iterdir()}
    output = source.with_name("small.int8")
    reports = ["--json", output / "summary.json", "--html", source.parent / "report.html"]
    printed = cli(
        "quantize", source, "--data", source.parent / "seen.txt", "--target onnxruntime --min-verdict bad", *reports
    )
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    assert "Score (generate)" in printed
    return output


def test_the_result_is_a_whole_folder_with_a_table_for_each_model(source, quantized):
    tables = {path.name.replace(".onnx", ".scales.json") for path in source.glob("*.onnx")}
    assert {path.name for path in quantized.iterdir()} == {path.name for path in source.iterdir()} | tables | {
        "summary.json"
    }
    for path in source.glob("*.onnx"):
        before, after = onnx.load(path), onnx.load(quantized / path.name)
        onnx.checker.check_model(after)
        assert [x.name for x in (*after.graph.input, *after.graph.output)] == [
            x.name for x in (*before.graph.input, *before.graph.output)
        ]
    summary = json.loads((quantized / "summary.json").read_text())
    assert (summary["calibration_samples"], summary["comparison"]["samples"], summary["judged_on"]) == (
        18,
        6,
        "set aside",
    )
    assert list(summary["parts"]) == ["encoder_model.onnx", FILES["merged"]]
    checked = onnxq.check(quantized)
    assert (checked.passed, checked.int8_layers, len(checked.parts)) == (True, 1 + 4 + 3 + 7, 4)


def test_the_score_is_that_of_generation_with_no_cache(source, quantized):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    rows = [tokenizer.encode_batch([text])[0].ids for text in UNSEEN]
    want, got = ([words_of(tokenizer.decode(ids)) for ids in generated(root, rows)] for root in (source, quantized))
    task = onnxq.compare(source, quantized, UNSEEN).task
    assert sum(map(len, want)) > 60
    assert task.score == pytest.approx(100 * (1 - sum(map(edit_distance, want, got)) / sum(map(len, want))))
    assert task.figures["identical_texts"] == sum(a == b for a, b in zip(want, got, strict=True)) > 0
    assert onnxq.compare(source, source, UNSEEN).task.score == 100


def test_shared_weights_are_smoothed_and_stored_once(quantized):
    stored = [x for x in constants(onnx.load(quantized / FILES["merged"])).values() if x.size >= WIDTH**2]
    assert Counter((x.dtype.name, x.size) for x in stored) == {("uint8", WIDTH**2): 3, ("uint8", VOCABULARY * WIDTH): 1}
    rewrites = json.loads((quantized / "decoder_model_merged.scales.json").read_text())["rewrites"]
    factors = {rewrite["consumers"][0]: rewrite["factors"] for rewrite in rewrites}
    assert factors["own"] == factors["later_own"]
    assert factors["own"][0] > 1.5 * np.median(factors["own"])


@pytest.mark.parametrize("forms", [("first", "later"), ("first",)])
def test_a_decoder_that_is_not_merged(forms, tmp_path):
    source = save_export(tmp_path / "hub", forms, subfolder="onnx")
    result = onnxq.quantize(source, SEEN[:12], CPU, eval_data=UNSEEN[:4])
    result.save(tmp_path / "out")
    assert list(result.tables) == [f"onnx/{name}" for name in ("encoder_model.onnx", *(FILES[form] for form in forms))]
    assert result.summary.comparison.sqnr_db > 15
    for form in forms:
        paths = [root / "onnx" / FILES[form] for root in (source, tmp_path / "out")]
        feed = {"input_ids": np.array([[9]]), "encoder_hidden_states": normal(1, 3, WIDTH) / 2}
        if form == "later":
            feed = {"input_ids": feed["input_ids"]}
            feed |= {f"past_key_values.0.{side}.value": normal(1, 1, 3, WIDTH) / 2 for side in ("decoder", "encoder")}
        assert sqnr(*(run(path, feed)[0] for path in paths)) > 18


def test_for_tensorrt_each_branch_has_its_own_constants_and_the_merged_file_builds(source, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr("onnxq.graph.save._LEAST_SAVED_BYTES", 1)
    result = onnxq.quantize(source, SEEN[:8], onnxq.Recipe(refine="fast"))
    result.save(tmp_path / "out")
    merged = tmp_path / "out" / FILES["merged"]
    heads = [
        x for x in onnx.load(merged, load_external_data=False).graph.initializer if list(x.dims) == [WIDTH, VOCABULARY]
    ]
    assert len(heads) == 2
    assert list(heads[0].external_data) == list(heads[1].external_data) != []
    assert onnxq.check(merged, build=True).built


def test_models_that_share_a_sidecar_get_one_each_and_the_samples_stay_behind(tmp_path):
    source = save_export(tmp_path / "in", ("first",))
    for path in source.glob("*.onnx"):
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data")  # it appends
    (source / "private.txt").write_text("\n".join(SEEN[:6]))
    onnxq.quantize(source, source / "private.txt", onnxq.Recipe(method="max", remainder="fp32", weights="pair")).save(
        tmp_path / "out"
    )
    assert not (tmp_path / "out" / "private.txt").exists()
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert onnxq.compare(source, tmp_path / "out", UNSEEN[:4]).sqnr_db > 10


def test_a_damaged_decoder_is_no_variant(tmp_path):
    source = save_export(tmp_path / "in")
    (source / FILES["merged"]).write_bytes((source / FILES["merged"]).read_bytes()[:999])
    with pytest.raises(onnxq.Error, match=r"merged\.onnx: got a truncated"):
        onnxq.quantize(source, SEEN)


def test_forms_of_one_decoder_compare_as_equal(source, tmp_path):
    assert onnxq.compare(source, save_export(tmp_path / "split", ("first", "later")), UNSEEN[:3]).task.score == 100


@pytest.mark.parametrize(
    ("options", "preferred"), [({}, "accuracy"), ({"prefer": "speed"}, "speed"), ({"format": "int4"}, "speed")]
)
def test_a_text_from_a_text_prefers_accuracy_unless_told_otherwise(source, options, preferred):
    result = onnxq.quantize(source, SEEN, recipe=onnxq.Recipe(target="onnxruntime", refine="none", **options))
    assert {table["recipe"]["prefer"] for table in result.tables.values()} == {preferred}


def test_a_pattern_applies_to_the_model_that_has_it(source):
    result = onnxq.quantize(source, SEEN[:6], onnxq.Recipe(target="onnxruntime", method="max", exclude="cross"))
    assert [name for name, kind in layer_formats(result).items() if kind is None] == [f"{FILES['merged']}: cross"]
    with pytest.raises(onnxq.Error, match="'crass' matches no node"):
        onnxq.quantize(source, SEEN, onnxq.Recipe(exclude="crass"))


@pytest.mark.parametrize("option", [{"min_score": 90}, {"task": "embed"}, {"labels": [1]}, {"tune": True}])
def test_an_option_for_one_model_is_refused(source, option):
    with pytest.raises(onnxq.Error, match="is about one model"):
        onnxq.quantize(source, SEEN, **option)


def test_bench_times_whole_texts(source, quantized, monkeypatch):
    monkeypatch.setattr("onnxq.pipeline.folder_compare.SECONDS", 0.05)
    assert not onnxq.bench(source, quantized, UNSEEN[:2], min_speedup=100).passed
    with pytest.raises(onnxq.Error, match="expected two such folders"):
        onnxq.bench(source, quantized / "encoder_model.onnx", UNSEEN)


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        (
            {"lang_to_id": {"<|en|>": 2}, "task_to_id": {"transcribe": 3}, "forced_decoder_ids": [[1, 7], [2, 5]]},
            [9, 7, 5],
        ),
        ({"forced_bos_token_id": 0}, [9, 0]),
        ({"forced_decoder_ids": [[1, 4]], "no_timestamps_token_id": 4}, [9, 4]),
        ({"lang_to_id": {"<|en|>": 2}, "task_to_id": {"transcribe": 3}, "no_timestamps_token_id": 4}, [9, None, 3, 4]),
        (
            {"lang_to_id": {"<|en|>": 2}, "task_to_id": {"translate": 5}, "language": "en", "task": "translate"},
            [9, 2, 5],
        ),
    ],
)
def test_the_prompt_is_what_the_settings_force(settings, prompt, tmp_path):
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"decoder_start_token_id": 9, "eos_token_id": 1} | settings)
    )
    assert GenerationSettings.of(FolderSettings(tmp_path)).prompt == prompt
