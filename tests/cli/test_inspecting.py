"""`tempra inspect`, and its page in a real browser."""

import os
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
from cli_models import NETWORK, ODD_NAMES, write_named

import tempra
from support.commands import in_process, model_of, report_of, text_of, write_model
from tempra.runtime.devices import Device

pytestmark = pytest.mark.usefixtures("folder")


def test_a_model():
    report = report_of("inspect", "net.onnx")
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}]
    assert report["operators"] == {"MatMul": 2, "Add": 1, "Abs": 1}
    assert (report["weight_bytes"], report["unsupported"], report["problem"]) == (48, [], None)
    assert text_of("inspect", "net.onnx", "--tensors").split() == [
        "product",
        "hidden",
        "y",
        "magnitude",
    ]


def test_what_a_model_cannot_have():
    write_model("odd.onnx", NETWORK.replace("Abs(", "my.Op(").replace("Add(", "Frobnicate("))
    text = text_of("inspect", "odd.onnx")
    assert "Unsupported: Frobnicate 'shift'\nUnsupported: my.Op 'size'" in text
    write_model("odd.onnx", NETWORK.replace("Abs(", "Abs<alpha = 1>("))
    assert "Abs 'size': attribute 'alpha'" in text_of("inspect", "odd.onnx")


def test_an_engine_is_neither_linked_nor_rebuilt(monkeypatch):
    tempra.build(model_of(NETWORK), target="neon").save("arm.engine")
    monkeypatch.delattr(Device, "link")
    monkeypatch.delattr("tempra.builder.pipeline.compile_program")

    report = report_of("inspect", "net.engine")
    assert (report["release"], report["summary"]["layer_count"]) == (tempra.__version__, 3)
    assert report["profiles"] == [{"batch": [1, 4, 8]}, {"batch": [16, 16, 32]}]
    assert [(x["kind"], x["precision"], x["tensors"], x["after"]) for x in report["kernels"]] == [
        ("matmul", "float32", ["hidden"], []),
        ("matmul", "float32", ["y"], [0]),
        ("loop", "float32", ["magnitude"], []),
    ]
    text = text_of("inspect", "arm.engine")
    assert "for neon" in text
    assert "tiles" in text
    old = Path(__file__).parent.parent / "fixtures" / "format1-sm_90-fp16.engine"
    assert "sm_90" in text_of("inspect", old)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ["chromium", "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("TEMPRA_REQUIRE_BROWSER"), "Chromium is not on the PATH"
        warnings.warn(reason := "the HTML page is NOT TESTED: Chromium is missing", stacklevel=1)
        pytest.skip(reason)
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


@contextmanager
def opened(browser, file):
    url, seen = Path(file).absolute().as_uri(), []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: seen.append(error))
        page.on("console", lambda message: seen.append(message.text))
        page.on("request", lambda request: seen.append(request.url))
        page.goto(url)
        yield page
    assert seen == [url]


def test_the_page_has_the_graph_times_a_roofline_and_a_search(browser, folder):
    quick = ["--duration=0", "--warm-up=0", "--profile", "--json"]
    (folder / "times.json").write_text(text_of("bench", "net.engine", *quick))
    text_of("inspect", "net.engine", "--html=page.html", "--times=times.json")

    with opened(browser, "page.html") as page:
        assert page.locator(".kernel").count() == page.locator("#roofline circle").count() == 3
        assert page.locator("#edges path").count() == 1
        assert all("µs" in text for text in page.locator(".time").all_inner_texts())
        assert page.locator("#roof").is_visible()
        for query, kernel in [("MIX", "1 matmul"), ("product", "0 matmul")]:
            page.fill("#search", query)
            assert page.inner_text("#count") == "1 of 3 kernels"
            assert page.inner_text(".kernel:not(.dimmed)").startswith(kernel)
        page.locator(".kernel").last.click()
        assert "Abs 'size'" in page.inner_text("#details")

    write_named("odd.onnx", ["x"], ["y"])
    assert (
        "another engine"
        in in_process("inspect", "odd.onnx", "--html=a", "--times=times.json").stderr
    )


def test_names_are_text_on_the_page(browser):
    write_named("<i>.onnx", ["<b>"], ODD_NAMES)
    text_of("inspect", "<i>.onnx", "--html=page.html", "--device=cpu")

    with opened(browser, "page.html") as page:
        assert page.title() == page.inner_text("h1") == "<i>.onnx"
        assert "no times" in page.inner_text("#legend")
        for name in ODD_NAMES:
            assert name in page.text_content("#about")
            page.fill("#search", name)
            assert name in page.text_content("#details") or repr(name) in page.text_content(
                "#details"
            )
        assert page.evaluate("window.broken") is None
        assert page.locator("img, i").count() == 0


def test_an_opset_that_cannot_be_read_is_the_problem_and_not_its_nodes(folder):
    onnx.save(model_of("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset=6), "old.onnx")
    facts = report_of("inspect", "old.onnx")
    assert (facts["unsupported"], "has opset 6" in facts["problem"]) == ([], True)
