"""The HTML report, in a real browser."""

import shutil

import numpy as np
import onnx
import pytest

from tests.helpers import cli
from tests.nets import ODD_NAMES, fragile_chain, mlp, normal, oddly_named


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if shutil.which("chromium") is None:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-background-networking"])


@pytest.fixture
def report(browser, folder):
    """Runs a command on a model and opens its report, which must load nothing else and raise no error."""
    page, trouble = browser.new_page(), []
    page.on("request", lambda request: request.url.endswith("r.html") or trouble.append(request.url))
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda one: trouble.append(one))

    def opened(model, command, status=0):
        onnx.save(model, "m.onnx")
        np.save("d.npy", normal(64, 32))
        cli(command, "--data d.npy --html r.html", status=status)
        page.goto((folder / "r.html").as_uri())
        return page

    yield opened
    page.close()
    assert not trouble


def column(page, table, index):
    return page.locator(f"#{table} tbody tr:not([hidden]) td:nth-child({index})").all_inner_texts()


def test_the_quantization_report(report):
    page = report(fragile_chain(), "quantize m.onnx --method max --min-verdict bad")
    assert page.locator("body > :first-child h1").inner_text().startswith("Bad. It is FAR FROM FP32")
    assert column(page, "ranking", 1)[0] == "layer4"
    heights = [mark.bounding_box()["y"] for mark in page.locator("#depth circle").all()]
    assert (len(heights), np.diff(heights).argmax()) == (8, 3)
    assert page.locator("#curve circle").count() > 3
    assert page.locator("#scales .histogram .cut").count() == 10  # with the Concat's two inputs

    for descending in (False, True):
        page.get_by_role("button", name="threshold").click()
        thresholds = [float(text) for text in column(page, "scales", 6)[:8]]
        assert thresholds == sorted(thresholds, reverse=descending)
    page.get_by_role("searchbox").fill("LAYER7")
    assert sorted(column(page, "scales", 2)) == ["activation", "weight"]


def test_names_stay_text(report):
    for command in ("quantize m.onnx", "sensitivity m.onnx", "compare m.onnx m.int8.onnx"):
        page = report(oddly_named(), command)
        assert "<b>y</b>" in page.locator("h1").inner_text()
        assert all(name in page.locator("#scales").text_content() for name in ODD_NAMES)
        assert page.locator("script").count() == 1


def test_a_failed_gate_is_the_verdict(report):
    report(mlp(), "quantize m.onnx")
    assert "under 90" in report(mlp(), "compare m.onnx m.int8.onnx --min-sqnr 90", 1).locator("h1").inner_text()


def test_2000_tensors(report, folder):
    page = report(mlp(1000), "quantize m.onnx --method max --max-samples 4")
    assert page.locator("output").inner_text() == "2000 of 2000"
    page.get_by_role("searchbox").fill("fc999")
    assert page.locator("output").inner_text() == "2 of 2000"
    assert (folder / "r.html").stat().st_size < 3_000_000
