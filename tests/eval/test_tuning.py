"""Fake models whose diversity and quality are known, so the right recommendation is too."""

import json
import shlex
from zlib import crc32

import pytest

from conformative import UserError
from conformative_client import Server, Settings
from conformative_client import generate as sample
from conformative_client.commands import generate
from conformative_eval.commands.tune import main
from conformative_eval.study.inputs import Inputs, read_inputs
from conformative_eval.tuning.grid import candidates, default_grids, parse_grid
from conformative_eval.tuning.holdout import split
from tests.client.fake import choice
from tests.eval.fakes import prose, write_jsonl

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
            return choice("length" if rambles(body) else "stop", content=text)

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
    assert "over instruct temperature=1.5 is clear" in report["verdict"][-2]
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
    assert report["verdict"][0] == "Plain sampling wins: use instruct temperature=1.5."
    assert report["body"]["model"] == "pair:instruct"


def test_a_setting_that_fails_on_held_out_prompts_is_not_recommended(tune, prompts):
    held = {prompt.prompt for prompt in split(read_inputs(prompts))[1].prompts}
    report = tune({(0.5, 1): 60}, lambda b: b["gamma"] < 1 and b["messages"][0]["content"] in held)
    assert report["recommended"] == "instruct"
    assert "lost too much on ended" in report["verdict"][1]


def test_a_conversation_is_held_out_whole_unless_the_sweep_began_otherwise(fake, tmp_path):
    rows = [{"instruction": f"task {n % 6}", "input": f"case {n}"} for n in range(12)]
    inputs = read_inputs(write_jsonl(tmp_path / "tasks.jsonl", rows))
    assert [len(part.prompts) for part in split(inputs, tmp_path)] == [8, 4]
    begun = split(inputs.bare())
    sample(begun[0].prompts, tmp_path / "arms/instruct/seed-0", server=Server(url=fake.url))
    assert split(inputs, tmp_path) == begun
    assert {prompt.prompt for prompt in begun[0].prompts} < {row["instruction"] for row in rows}


def test_the_default_sweep_covers_each_lever():
    tried = candidates(Settings(), default_grids(Settings()), (), 0.05)
    assert len(tried) == 30
    options = {key for c in tried if c.family == "mixed" for key in c.options}
    assert options == {"gamma", "temperature", "top_p", "base_context", "spread"}


def test_bad_input(prompts):
    assert parse_grid("top-p=0.9 base_context=same") == {"top_p": [0.9], "base_context": ["same"]}
    assert parse_grid(f"x={'[' * 5000}") == {"x": ["[" * 5000]}
    with pytest.raises(UserError, match="expected terms like"):
        parse_grid("gamma 0.5")
    with pytest.raises(UserError, match="needs 6 different ones and got 5"):
        split(Inputs(read_inputs(prompts).prompts[:5], []))
