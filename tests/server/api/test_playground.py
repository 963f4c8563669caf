"""The playground in headless Chromium, against the real server."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from conformative_eval.metrics.diversity import vendi_ngram
from tests.server.api.pair import KEY

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH"),
]
PATIENCE = {"timeout": 600_000}
MARKUP = "<img src=x onerror=\"document.title='ran'\"> $(false) `false` \\ 🙂"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.set_default_timeout(120_000)
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused(**PATIENCE)
    yield page
    page.close()
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


def finished(page, group):
    status = page.locator(f"#{group} [role=status]")
    expect(status).to_contain_text("Vendi", **PATIENCE)
    return page.locator(f"#{group} li").all_text_contents(), float(status.inner_text().split()[1])


def test_both_groups_stream_by_keyboard_alone(page, tmp_path):
    bodies = []
    page.on("request", lambda r: r.method == "POST" and bodies.append(r.post_data_json))
    page.keyboard.type(KEY)
    sliders = "Tab", "Tab", "ArrowLeft", "ArrowLeft", "Tab", "End"
    for key in *sliders, "Tab", "3", "Tab", "3", "0", "Enter":
        page.keyboard.press(key)
    for group in "instruct", "mixed":
        texts, score = finished(page, group)
        assert len(set(texts)) == 3
        assert score == pytest.approx(vendi_ngram(texts), abs=0.05)
    page.screenshot(path=tmp_path / "wide.png", full_page=True)

    with page.expect_request("**/chat/completions"):
        page.get_by_role("slider", name="Gamma").press("ArrowLeft")
    assert [(body["gamma"], body["spread"]) for body in bodies] == [(1, 0), (0.4, 1), (0.35, 1)]
    assert {body["model"] for body in bodies} == {"pair"}  # so both are truncated alike
    page.keyboard.press("Escape")
    expect(page.locator("#mixed [role=status]")).to_have_text("Stopped")

    page.set_viewport_size({"width": 380, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.screenshot(path=tmp_path / "narrow.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_refusals_are_shown(page):
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("refused this key", **PATIENCE)
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("Tokens").fill("9999")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("9999", **PATIENCE)


def test_model_text_stays_text(page):
    chunk = json.dumps({"choices": [{"index": 0, "delta": {"content": MARKUP}}]})
    stream = f"data: {chunk}\n\ndata: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    page.keyboard.type(f"{KEY}\n")
    assert finished(page, "mixed")[0][0] == MARKUP
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(("language", "runner"), [("curl", "sh"), ("Python", sys.executable)])
def test_the_copied_request_runs(page, language, runner):
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("Prompt").fill(f"It's\n{MARKUP}")
    page.get_by_label("Tokens").fill("1")
    page.keyboard.press("Enter")
    finished(page, "mixed")
    page.get_by_role("button", name=f"Copy as {language}").press("Enter")
    expect(page.locator("#copied")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    env = os.environ | {"VLLM_API_KEY": KEY}
    done = subprocess.run([runner, "-c", code], env=env, capture_output=True, check=True)
    assert done.stdout
    if language == "curl":
        assert json.loads(done.stdout)["conformative"]["gamma"] == 0.5


@pytest.mark.parametrize(
    "texts",
    [
        ["The keeper slept."] * 3,
        ["", "Yes", "Yes", "No"],
        ["The keeper didn't sleep, so he rowed.", "The keeper's dog didn't sleep.", "He rowed."],
    ],
)
def test_the_vendi_score_is_the_evaluations(page, texts):
    score = page.evaluate("async (texts) => (await import('./vendi.js')).vendi(texts)", texts)
    assert score == pytest.approx(vendi_ngram(texts), abs=1e-6)
