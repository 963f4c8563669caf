"""The playground in headless Chromium, against the real server."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from conformative_eval.metrics.diversity import count_near_duplicates, ngram_kernel
from conformative_eval.metrics.ngrams import word_ids
from tests.server.api.pair import KEY

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH"),
]
expect.set_options(timeout=120_000)
CHAT = "**/chat/completions"
SIDES = "instruct", "mixed"
MARKUP = "<img src=x onerror=\"document.title='ran'\"> $(false) `false` \\ 🙂"
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def locked(browser, server):
    """The page as it opens, asking for the key."""
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.set_default_timeout(120_000)
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    yield page
    page.close()
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


@pytest.fixture
def page(locked):
    """Connected, and set to a small request."""
    for label, value in {"API key": KEY, "Samples": "2", "Tokens": "2"}.items():
        locked.get_by_label(label).fill(value)
    expect(locked.locator("#copy-curl")).to_be_enabled()
    return locked


def generate(page):
    page.get_by_role("button", name="Generate").click()


def states(page):
    return page.locator(".scores [role=status]")


def scored(page):
    """How many samples differ on each side, once both have finished."""
    expect(states(page)).to_contain_text(["differ"] * 2)
    return [int(text.split()[0]) for text in states(page).all_text_contents()]


def samples(page, side):
    return page.locator(f"#{side} li p").all_text_contents()


def events(*texts, end="data: [DONE]\n\n"):
    choices = [{"index": i, "delta": {"content": text}} for i, text in enumerate(texts)]
    return f"data: {json.dumps({'choices': choices})}\n\n{end}"


def test_both_sides_stream_by_keyboard_alone(locked):
    page, bodies = locked, []
    page.on("request", lambda r: r.method == "POST" and bodies.append(r.post_data_json))
    page.keyboard.type(KEY)
    sliders = "Tab", "Tab", "ArrowLeft", "ArrowLeft", "Tab", "End"
    for key in *sliders, "Tab", "3", "Tab", "1", "2", "Enter":
        page.keyboard.press(key)
    scored(page)
    assert [len([*filter(None, samples(page, side))]) for side in SIDES] == [3, 3]

    with page.expect_request(CHAT):
        page.get_by_role("slider", name="Gamma").press("ArrowLeft")
    assert [(body["gamma"], body["spread"]) for body in bodies] == [(1, 0), (0.4, 1), (0.35, 1)]
    assert {body["model"] for body in bodies} == {"pair"}  # so both are truncated alike
    assert len({body["seed"] for body in bodies}) == 1


def test_the_count_follows_the_samples_and_the_sliders(page):
    page.evaluate("() => { crypto.getRandomValues = (seeds) => seeds }")
    for label, value in {"Samples": "6", "Tokens": "12", "Temperature": "0.5"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Gamma").fill("0")
    generate(page)
    instruct, mixed = scored(page)
    assert instruct < mixed
    page.get_by_label("Gamma").fill("1")
    assert scored(page) == [instruct, instruct]
    assert samples(page, "mixed") == samples(page, "instruct")


def test_a_stop_while_connecting_holds(locked):
    page, waiting = locked, []
    page.route("**/models", lambda route: waiting.append(route))
    page.get_by_label("API key").fill(KEY)
    generate(page)
    page.get_by_role("button", name="Stop").click()
    for route in waiting:
        route.continue_()
    expect(states(page)).to_have_text(["Stopped"] * 2)
    expect(page.locator("li")).to_have_count(0)


def test_stop_frees_the_server_and_a_slider_then_fills_both_sides(page, server):
    page.get_by_label("Tokens").fill("400")
    generate(page)
    expect(page.locator("#mixed")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(states(page)).to_have_text(["Stopped"] * 2)
    assert server.becomes_idle()
    page.route(CHAT, lambda route: route.fulfill(body=events("One", "Two")))
    page.get_by_label("Gamma").fill("0.3")
    assert scored(page) == [2, 2]


@pytest.mark.parametrize(
    ("label", "bad", "good", "message"),
    [
        ("Temperature", "0", "1", "Enter a number from 0.01 to 2."),
        ("Tokens", "9999", "2", "Enter a whole number from 1 to 512."),
        ("Samples", "", "2", "Enter a whole number from 2 to 16."),
        ("Prompt", "", "Hi", "Enter a prompt."),
    ],
)
def test_a_bad_value_is_explained_by_its_field_until_it_is_right(page, label, bad, good, message):
    field = page.get_by_label(label)
    field.fill(bad)
    generate(page)
    expect(field).to_be_focused()
    expect(field).to_have_accessible_description(message)
    expect(states(page)).to_have_text(["No samples yet"] * 2)
    expect(page.locator("#copy-python")).to_be_disabled()
    field.fill(good)
    expect(field).to_have_accessible_description("")
    expect(page.locator("#copy-python")).to_be_enabled()


def test_the_servers_refusal_stands_by_the_field(page):
    prompt = page.get_by_label("Prompt")
    prompt.fill("word " * 600)
    generate(page)
    expect(states(page)).to_have_text(["Refused"] * 2)
    expect(prompt).to_have_accessible_description(re.compile(r"512 tokens.*prompt\.$"))
    prompt.fill("Hi")
    expect(prompt).to_have_accessible_description("")


def test_a_wrong_key_is_named_and_leaves_nothing_to_copy(locked):
    key = locked.get_by_label("API key")
    expect(key).to_have_accessible_description("Enter the server's API key.")
    locked.keyboard.type("wrong\n")
    expect(key).to_have_accessible_description("The server refused this key.")
    expect(locked.locator("#copy-curl")).to_be_disabled()
    key.fill(KEY)
    key.blur()
    expect(locked.locator("#curl")).to_contain_text('"model":"pair"')
    expect(key).to_have_accessible_description("")


def test_with_no_base_the_page_starts_with_spread(locked):
    def without_base(route):
        cards = route.fetch().json()
        cards["data"][0]["conformative"]["base"] = None
        route.fulfill(json=cards)

    locked.route("**/models", without_base)
    locked.get_by_label("API key").fill(KEY)
    locked.get_by_label("API key").blur()
    expect(locked.locator("#curl")).to_contain_text('"gamma":1,"spread":1')
    expect(locked.get_by_label("Gamma")).to_be_disabled()


BUSY = {"error": {"message": "The queue is full. Retry soon.", "code": 429}}
NAN = f"data: {json.dumps({'error': {'message': 'scores are NaN', 'code': 500}})}\n\n"


@pytest.mark.parametrize(
    ("fault", "state", "message", "kept"),
    [
        (lambda route: route.fulfill(status=429, json=BUSY), "Server busy", "queue is full", []),
        (lambda route: route.fulfill(body=events("A", end="")), "Cut off", "broke", ["A", ""]),
        (lambda route: route.fulfill(body=events("A", end=NAN)), "Failed", "NaN", ["A", ""]),
        (lambda route: route.abort(), "No connection", "does not answer", []),
    ],
)
def test_a_fault_has_its_own_state_until_the_next_try(page, fault, state, message, kept):
    page.route(CHAT, fault)
    generate(page)
    expect(states(page)).to_have_text([state] * 2)
    expect(page.locator("#error")).to_contain_text(message)
    assert samples(page, "mixed") == kept
    page.unroute(CHAT)
    page.keyboard.press("Control+Enter")
    scored(page)
    expect(page.locator("#error")).to_be_empty()


def test_shared_phrases_are_marked_as_text_and_fit_a_phone(page):
    texts = [MARKUP, f"See {MARKUP}", "x" * 200, " "]
    page.set_viewport_size(PHONE)
    page.route(CHAT, lambda route: route.fulfill(body=events(*texts)))
    page.get_by_label("Samples").fill("4")
    generate(page)
    assert scored(page) == [2, 2]
    assert samples(page, "mixed") == texts
    expect(page.locator("#mixed mark")).to_contain_text(["img src=x onerror"] * 2)
    expect(page.locator("#mixed small")).to_have_text(["like 1", "empty"])
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.locator("#meaning").scroll_into_view_if_needed()
    for state in states(page).all():
        expect(state).to_be_in_viewport()


@pytest.mark.parametrize(("language", "runner"), [("curl", "sh"), ("python", sys.executable)])
def test_the_copied_request_runs(page, language, runner):
    page.get_by_label("Prompt").fill(f"It's\n{MARKUP}")
    button = page.locator(f"#copy-{language}")
    button.press("Enter")
    expect(button).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    env = os.environ | {"VLLM_API_KEY": KEY}
    done = subprocess.run([runner, "-c", code], env=env, capture_output=True, check=True)
    assert done.stdout
    if language == "curl":
        assert json.loads(done.stdout)["conformative"]["gamma"] == 0.5


def test_which_samples_are_alike(locked):
    prompt = "Write about the keeper of the light."
    opening = "{0} " * 40
    cases = {
        ("Once upon a time he rowed.", "No.", "She slept, once upon a time!"): [-1, -1, 0],
        ("One of the dogs slept.", "One of the boats sank."): [-1, -1],
        ("Blue", "blue.", "Red", "🙂", "🙂", "🙁"): [-1, 0, -1, -1, 3, -1],
        ("The keeper of the light slept.", "The keeper of the light rowed out to sea."): [-1, -1],
        ("The keeper of the light.",) * 2: [-1, 0],
        ("从前有一个灯塔看守人住在海边", "从前有一个灯塔看守人喜欢猫", "今天下雨"): [-1, 0, -1],
        tuple(f"{opening.format(word)}in the end he slept" for word in "ab"): [-1, -1],
    }
    script = "async (args) => (await import('./likeness.js')).compare(...args)"
    for texts, expected in cases.items():
        likes = [found["like"] for found in locked.evaluate(script, [[*texts], prompt])]
        assert likes == expected, texts
        near_duplicates = count_near_duplicates(ngram_kernel(word_ids(texts)), texts)
        assert sum(like >= 0 for like in likes) >= near_duplicates, texts
