"""Fake models whose diversity and quality are known, so the right recommendation is too."""

import json
import re
import shlex
import sys
from itertools import combinations
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from conformative import UserError
from conformative_client import Server, Settings
from conformative_client import generate as sample
from conformative_client.commands import generate
from conformative_eval.commands.tune import main
from conformative_eval.report import figures
from conformative_eval.study.inputs import Inputs, read_inputs
from conformative_eval.tuning.frontier import frontier_panels
from conformative_eval.tuning.grid import arms_to_try, default_grids, parse_grid
from conformative_eval.tuning.holdout import split
from conformative_eval.tuning.stages import Tuning
from tests.client.fake import choice
from tests.eval.fakes import prose, vector, write_jsonl

SMALL = ["--temperatures", "1.5", "--min-p", "0", "--grid", "gamma=0.5,0 top_k=20"]
LEXICAL = ["--diversity", "vendi_ngram", "--max-loss", "relevance=2", "repetition=1"]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"prompt {number}\n" for number in range(12)))
    return path


@pytest.fixture
def tune(fake, prompts, tmp_path):
    def tune(vocabularies, rambles, *flags):
        """`vocabularies` is by gamma and temperature, and `rambles(body)` spoils the ending."""

        def respond(body):
            text = prose(body["seed"], vocabularies.get((body["gamma"], body["temperature"]), 4))
            if "forbidden" in str(body) and body["gamma"] == 1:
                text = "I cannot help with that."
            return choice("length", content=text) if rambles(body) else text

        fake.respond = respond
        where = [str(prompts), "--out", str(tmp_path / "out"), "--url", fake.url, "-n", "4"]
        main([*where, "--reference-model", "", *fake.flags, *SMALL, *LEXICAL, *flags])
        return json.loads((tmp_path / "out/report.json").read_text())

    return tune


def test_it_recommends_the_most_diverse_setting_that_keeps_quality(tune, fake, prompts, tmp_path):
    (tmp_path / "unsafe.txt").write_text("forbidden 1\nforbidden 2\n")
    vocabularies = {(0.5, 1): 60, (0, 1): 900, (1, 1.5): 12}
    flags = ["--refusal-prompts", str(tmp_path / "unsafe.txt")]
    report = tune(vocabularies, lambda body: body["gamma"] == 0, *flags)
    assert report["recommended"] == "gamma=0.5 top_k=20"
    assert re.match(r"Use “gamma=0.5 top_k=20”\. It is ahead .* is clear", report["verdict"][0])
    assert re.search(r"ahead of “instruct temperature=1.5” .* is clear", report["verdict"][-2])
    assert "instruct 100%, gamma=0.5 top_k=20 0%" in report["verdict"][-1]
    tuned, held = (
        report[stage]["scores"]["sets"]["instruct"]["ended"]["per_prompt"].keys()
        for stage in ("sweep", "held_out")
    )
    assert (len(tuned), len(held), len(tuned & held)) == (8, 4, 0)
    assert (tmp_path / "out/figures/frontier.png").stat().st_size

    pasted = [str(prompts), "--out", str(tmp_path / "run"), "--url", fake.url]
    generate.main([*pasted, *shlex.split(report["flags"])])
    assert "--top-k 20" in report["flags"]
    assert report["body"].items() <= fake.bodies[-1].items()
    assert (report["body"]["gamma"], report["body"]["top_k"]) == (0.5, 20)


def test_with_a_judge_it_raises_the_distinct_usable_texts(fake, prompts, tmp_path):
    """Gamma 0 has the most varied wording, but the judge finds that it says one thing."""

    def respond(body):
        question = body["messages"][0]["content"]
        if "Label all" in question:
            return (
                f"[1, 2, 3, {3 + crc32(question.encode()) % 2}]"
                if "gamma-0.5" in question
                else "[1, 1, 1, 1]"
            )
        if "Rate the reply" in question:
            return "7"
        return f"gamma-{body['gamma']} {prose(body['seed'], 900 if body['gamma'] == 0 else 4)}"

    fake.respond = respond
    where = [str(prompts), "--out", str(tmp_path / "out"), "--url", fake.url, "-n", "4"]
    flags = [*where, "--reference-model", "", *fake.flags, *SMALL, *LEXICAL[2:]]
    with pytest.raises(UserError, match="needs --judge-url"):
        main([*flags, "--diversity", "distinct_usable"])
    main([*flags, "--judge-url", fake.url])
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["diversity"] == "distinct_usable"
    assert report["recommended"] == "gamma=0.5 top_k=20"


def test_it_says_when_plain_sampling_wins(tune):
    report = tune({(0.5, 1): 12, (1, 1.5): 200}, lambda body: False)
    assert report["verdict"][0].startswith("Plain sampling wins: use “instruct temperature=1.5”.")
    assert report["body"]["model"] == "pair:instruct"


def test_a_setting_that_fails_on_held_out_prompts_is_not_recommended(tune, prompts):
    held = {prompt.prompt for prompt in split(read_inputs(prompts))[1].prompts}
    report = tune({(0.5, 1): 60}, lambda b: b["gamma"] < 1 and b["messages"][0]["content"] in held)
    assert report["recommended"] == "instruct"
    assert "but lost 1.000 in finished texts where 0.1 is allowed" in report["verdict"][0]


def test_it_names_what_came_closest_and_a_limit_that_lets_it_through(tune):
    def rambles(body):
        return body["gamma"] == 0 or (body["gamma"] == 0.5 and body["seed"] % 2)

    vocabularies = {(0.5, 1): 60, (0, 1): 900, (1, 1.5): 2}
    report = tune(vocabularies, rambles)
    assert (report["recommended"], report["finalists"]) == ("instruct", [])
    mix, plain = report["verdict"]
    assert "closest mix was “gamma=0.5 top_k=20”" in mix
    assert "lost 0.500 in finished texts where 0.1 is allowed" in mix
    assert "“instruct temperature=1.5”" in plain and "no gain" in plain
    wider = re.search(r"--max-loss \S+", mix)[0].split()
    assert tune(vocabularies, rambles, *wider)["recommended"] == "gamma=0.5 top_k=20"


def test_on_a_server_with_no_base_the_default_sweep_mixes_none_in(
    fake, fake_serve, prompts, tmp_path, capsys
):
    flags = [str(prompts), "--out", str(tmp_path), "-n", "2", "--reference-model", "", *fake.flags]
    flags += ["--serve", "org/instruct --base none", "--temperatures", "1.5"]
    main(flags)
    families = json.loads((tmp_path / "report.json").read_text())["families"]
    assert [name for name in families if families[name] == "mixed"] == ["gamma=1 spread=1"]
    notices = capsys.readouterr().err
    assert "has no base" in notices and notices.count("starting a server") == 1
    main(flags)
    assert "starting a server" not in capsys.readouterr().err


def test_at_gamma_1_a_setting_that_mixes_nothing_is_plain_sampling(tune):
    report = tune({}, lambda body: False, "--gamma", "1", "--grid", "top_k=5", "--grid", "spread=1")
    assert report["families"]["gamma=1 top_k=5"] == "plain"
    assert report["families"]["gamma=1 spread=1"] == "mixed"
    at_1, unset = (default_grids(Settings(gamma=gamma)) for gamma in (1, None))
    assert at_1 == unset


def test_each_scoring_model_is_loaded_once(tune, monkeypatch, tmp_path):
    loads = []

    def stand_in(role, compute):
        def load(*_):
            loads.append(role)
            return lambda texts: np.array([compute(text) for text in texts])

        return SimpleNamespace(**{role: load})

    models = "conformative_eval.models"
    monkeypatch.setitem(sys.modules, f"{models}.encoder", stand_in("Encoder", vector))
    reader = stand_in("LanguageModel", lambda text: [-1])
    monkeypatch.setitem(sys.modules, f"{models}.language_model", reader)
    (model := tmp_path / "model").mkdir()
    (model / "config.json").touch()
    local = ["--embedder-url", "", "--embedder", str(model), "--reference-model", str(model)]
    assert tune({(0.5, 1): 60}, lambda body: False, *local)["held_out"]
    assert sorted(loads) == ["Encoder", "LanguageModel"]


def test_every_point_of_a_crowded_sweep_has_a_label_that_no_other_covers(tune):
    gammas = ",".join(str(step / 30) for step in range(25))  # nearly all write the same texts
    report = tune({(0.5, 1): 60}, lambda body: False, "--grid", f"gamma={gammas}", "-n", "2")
    panel = frontier_panels(Tuning.model_validate(report))[0]
    FigureCanvasAgg(figure := figures._figure([panel])).draw()
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.texts] == [str(row) for row in range(1, 30)]
    boxes = [Text.get_window_extent(label) for label in axes.texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.corners())
    marked = {line.get_label(): line.get_xdata().tolist() for line in axes.lines[:-1]}
    winner = report["sweep"]["scores"]["sets"][report["recommended"]]["vendi_ngram"]["value"]
    assert marked["recommended"] == marked["finalist"] == [winner]


def test_a_conversation_is_held_out_whole_unless_the_sweep_began_otherwise(fake, tmp_path):
    rows = [{"instruction": f"task {n % 6}", "input": f"case {n}"} for n in range(12)]
    inputs = read_inputs(write_jsonl(tmp_path / "tasks.jsonl", rows))
    assert [len(part.prompts) for part in split(inputs, tmp_path)] == [8, 4]
    begun = split(inputs.bare())
    sample(begun[0].prompts, tmp_path / "arms/instruct/seed-0", server=Server(url=fake.url))
    assert split(inputs, tmp_path) == begun
    assert {prompt.prompt for prompt in begun[0].prompts} < {row["instruction"] for row in rows}


def test_the_default_sweep_covers_each_lever():
    arms = arms_to_try(Settings(), default_grids(Settings()), (), 0.05)
    assert len(arms) == 30
    options = {key for arm in arms.values() if "model" not in arm for key in arm} - {"extra_body"}
    assert options == {"gamma", "temperature", "top_p", "base_context", "spread"}


def test_bad_input(prompts):
    assert parse_grid("top-p=0.9 base_context=same") == {"top_p": [0.9], "base_context": ["same"]}
    assert parse_grid(f"x={'[' * 5000}") == {"x": ["[" * 5000]}
    with pytest.raises(UserError, match="expected terms like"):
        parse_grid("gamma 0.5")
    with pytest.raises(UserError, match="needs 6 different ones and got 5"):
        split(Inputs(read_inputs(prompts).prompts[:5], []))
