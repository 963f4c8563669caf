"""Reports on texts whose variety and faults are known, as sentences and in headless Chromium."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from conformative_eval.commands.run import main
from conformative_eval.scoring.catalogue import METRICS
from conformative_eval.scoring.meanings import MEANINGS
from conformative_eval.study.conclusion import conclude
from conformative_eval.study.results import Results
from tests.eval.fakes import prose, write_jsonl

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> $x^$"
ODD_NAME = "x <b>$y^$"
VOCABULARIES = {"plain": 6, "varied": 30, "junk": 10**6, "twin": 6}


def write_report(folder, arms):
    """Each arm is compared with the first. `junk` is the most varied, and never ends a text."""
    lines = ['scoring.metrics = ["vendi_ngram", "ended"]']
    for arm in arms:
        rows = [
            {
                "prompt": f"p{p}",
                "incipit": f"i{i}",
                "text": f"i{i} {MARKUP} {p}{i}"
                if arm == ODD_NAME
                else f"i{i} {prose(f'{arm}{p}{i}', VOCABULARIES[arm])}",
                "finish_reason": "length" if arm == "junk" else "stop",
            }
            for p in range(8)
            for i in range(5)
        ]
        path = write_jsonl(folder / f"{len(lines)}.jsonl", rows)
        lines.append(f"arms.{json.dumps(arm)}.file = '{path.name}'")
    (folder / "study.toml").write_text("\n".join(lines))
    main([str(folder / "study.toml"), "--out", str(folder)])
    return Results.model_validate_json((folder / "report.json").read_bytes())


def conclusion_of(results):
    return conclude(results.experiments["arms"], results)


def test_the_lead_goes_to_the_most_varied_arm_that_keeps_its_quality(tmp_path, capsys):
    results = write_report(tmp_path, VOCABULARIES)
    summary, (twin, junk) = conclusion_of(results)
    ahead, behind = (results.scores.sets[arm]["vendi_ngram"].value for arm in ("varied", "plain"))
    assert summary.startswith(
        f"“varied” is ahead of “plain” in variety of wording ({ahead:.2f} against {behind:.2f}), "
        f"and on 8 prompts that difference of {ahead - behind:.3f} is clear (p = "
    )
    assert summary.endswith("It shows no marked loss of quality (finished texts).")
    assert junk.endswith("It does markedly worse in finished texts (0.000 against 1.000).")
    assert "could be chance" in twin
    assert summary in capsys.readouterr().out

    results.settings["varied"] = {"gamma": 0.5, "server": {"settings": {"spread": 1}}}
    assert "runs two models for each token and draws spare samples" in conclusion_of(results)[0]
    for comparison in results.experiments["arms"].length_matched:
        comparison.test.p_holm = 0.5
    assert "not clear once the texts are cut to equal lengths" in conclusion_of(results).summary
    results.experiments["arms"].diversity[0].test.p_holm = 0.5
    assert re.match(r"“varied” is ahead .* could be chance", conclusion_of(results).summary)


def test_a_hypothesis_that_fails_is_told_the_right_way_round(tmp_path):
    summary = conclusion_of(write_report(tmp_path, ["varied", "plain"])).summary
    assert re.match(r"“plain” is behind “varied” .* difference of 0\.\d+ is clear", summary)


def test_one_arm_alone_claims_nothing(tmp_path):
    assert "Nothing was tested" in conclusion_of(write_report(tmp_path, ["plain"])).summary


def test_every_metric_is_explained():
    assert list(MEANINGS) == list(METRICS)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
class TestInABrowser:
    @pytest.fixture(scope="class")
    @staticmethod
    def browser():
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"))

    @pytest.fixture(scope="class")
    @staticmethod
    def report(tmp_path_factory):
        write_report(folder := tmp_path_factory.mktemp("report"), ["plain", "twin", ODD_NAME])
        return folder / "report.html"

    @pytest.fixture
    def page(self, browser, report):
        page = browser.new_page(viewport={"width": 360, "height": 740})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())
        yield page
        page.close()
        assert not errors and all(url.startswith(report.parent.as_uri()) for url in requests)

    def test_model_text_stays_text(self, page):
        page.select_option("#prompt", index=2)
        page.fill("#number", "4")
        page.keyboard.press("Tab")
        assert page.locator("#stories mark").all_inner_texts() == ["i3"] * 3
        assert page.locator("#stories p").nth(2).inner_text() == f"i3 {MARKUP} 23"
        assert page.locator("b").count() == 0
        assert page.locator("img").count() == page.locator("figure").count() == 1

    def test_a_phone_shows_the_conclusion_at_once_and_never_scrolls_sideways(self, page):
        box = page.locator(".conclusion").bounding_box()
        assert box["y"] + box["height"] < 740
        assert "Variety of wording" in page.locator("dt").first.inner_text()
        page.evaluate("document.querySelectorAll('details').forEach((d) => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    def test_the_plot_marks_what_the_table_finds_clear(self, page):
        svg = base64.b64decode(page.locator("img").get_attribute("src").partition(",")[2])
        texts = [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]
        plotted = [text.removeprefix("+").split(", ") for text in texts if ", " in text]
        rows = page.locator("details table").first.locator("tr:has(td)").all()
        cells = [row.locator("td").all_text_contents() for row in rows]
        words = {"yes": "clear", "no": "could be chance"}
        assert plotted == [[row[2].split()[0], words[row[3]]] for row in cells]
        assert {row[3] for row in cells} == {"yes", "no"}

    @pytest.mark.parametrize("leaves", [True, False], ids=["another page", "a link within"])
    def test_after_back_the_controls_agree_with_the_stories(self, page, report, leaves):
        if not leaves:
            page.get_by_role("link", name="Stories").click()
        page.select_option("#prompt", index=5)
        page.fill("#number", "3")
        page.get_by_label("twin").uncheck()
        if leaves:
            (other := report.with_name("other.html")).write_text("Elsewhere")
            page.goto(other.as_uri())
        page.go_back()
        page.wait_for_timeout(200)  # A browser restores a form after the page has loaded.
        assert page.inner_text("#asked") == page.input_value("#prompt")
        assert page.locator("mark").first.inner_text() == f"i{int(page.input_value('#number')) - 1}"
        assert page.locator("article").count() == page.locator("fieldset :checked").count()
