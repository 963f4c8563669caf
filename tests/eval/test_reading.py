"""Texts in the shapes that generators and data sets have."""

import io
import json
import sys

import pandas as pd
import pytest

from conformative import UserError
from conformative_client import Server, Settings, export, generate
from conformative_eval import Scoring, Text, read_texts, score
from conformative_eval.commands.score import main
from tests.client.fake import choice
from tests.eval.fakes import prose, write_jsonl

COUNTS = Scoring(metrics=("vendi_ngram", "length", "ended", "compression_ratio", "duplicates"))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def batch_line(id_, *texts, status=200):
    choices = [{"message": assistant(text), "finish_reason": "stop"} for text in texts]
    return {"custom_id": id_, "response": {"status_code": status, "body": {"choices": choices}}}


@pytest.fixture
def printed(capsys):
    def call(*arguments):
        capsys.readouterr()
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize(
    "rows",
    [
        *(
            [{"prompt": "a", name: t} for t in "xy"]
            for name in ("Response", "completion", "output")
        ),
        [{"instruction": "a", "input": "", "output": text} for text in "xy"],
        [{"prompt": "a", "generations": ["x", "y"]}],
        [{"question": "a", "outputs": [{"text": "x"}, {"text": "y"}]}],
        [{"turns": ["a"], "responses": '["x", "y"]'}],
        [{"messages": [user("a"), assistant(text)]} for text in "xy"],
        [{"prompt": [user("a")], "completion": [assistant(text)]} for text in "xy"],
        [
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": text}]}
            for text in "xy"
        ],
        [batch_line("r", "x", "y") | {"body": {"messages": [user("a")]}}],
    ],
)
def test_the_usual_shapes_need_no_flag(tmp_path, rows):
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")
    for source in (write_jsonl(tmp_path / "t.jsonl", rows), tmp_path / "t.parquet", rows):
        assert [text[:2] for text in read_texts(source)] == [("a", "x"), ("a", "y")]


def test_of_two_columns_either_can_be_named(tmp_path, printed, capsys):
    path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "a", "text": "x", "output": "y z"}])
    assert read_texts(path) == [Text("a", "x")]
    assert "--text-field" in capsys.readouterr().err
    result = printed(path, "--text-field", "output", "--metrics", "length")
    assert result["sets"][str(path)]["length"]["value"] == 2
    human = write_jsonl(tmp_path / "h.jsonl", [{"prompt": "a", "mine": "w"}])
    with pytest.raises(UserError, match="--reference-text-field"):
        printed(path, "--reference", human)
    assert printed(path, "--reference", human, "--reference-text-field=mine", "--metrics=length")


def test_what_is_no_whole_reply_is_left_out_and_counted(tmp_path, printed):
    rows = [{"text": t, "finish_reason": "stop"} for t in (float("nan"), None, "kept")]
    rows += [{"text": "Half", "finish_reason": r} for r in ("abort", "error", "content_filter")]
    rows += [{"text": "kept too long", "finish_reason": "MAX_TOKENS"}]
    rows = [{"prompt": "a", **row} for row in rows]
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv", na_rep="NaN")
    for path in (write_jsonl(tmp_path / "t.jsonl", rows), tmp_path / "t.csv"):
        result = printed(path, "--metrics", "length,ended")
        assert [m["value"] for m in result["sets"][str(path)].values()] == [2, 0.5]
        assert [note.partition(": Left out for ")[2] for note in result["notes"]] == [
            "no text: 2.",
            *(f"finish_reason {r}: 1." for r in ("abort", "error", "content_filter")),
        ]


def test_batch_output_is_grouped_by_request_or_by_its_inputs_prompts(fake, tmp_path, printed):
    lines = [batch_line("r2", "x", "y"), batch_line("r1", "z", "w"), batch_line("r3", status=400)]
    lines.append({"custom_id": "r4", "response": None, "error": {"code": "batch_expired"}})
    path = write_jsonl(tmp_path / "out.jsonl", lines)
    asked = [{"custom_id": f"r{n}", "body": {"messages": [user("a")]}} for n in range(1, 5)]
    flags = [path, "--metrics", "vendi_ngram,relevance", *fake.flags]

    alone = printed(*flags)
    assert alone["sets"][str(path)]["vendi_ngram"]["per_prompt"] == pytest.approx(
        {"r1": 2, "r2": 2}
    )
    assert "without their prompts" in alone["sets"][str(path)]["relevance"]["reason"]
    assert "no text: 2" in alone["notes"][0] and "--prompts" in alone["notes"][1]
    joined = printed(*flags, "--prompts", write_jsonl(tmp_path / "in.jsonl", asked))
    assert joined["sets"][str(path)]["vendi_ngram"]["per_prompt"] == pytest.approx({"a": 4})


@pytest.fixture
def run(fake, tmp_path):
    """With texts that a spreadsheet would change, and conversations that end alike."""

    def respond(body):
        opening = ["- ", "'=", " ", "e\u0301\r\n", ""][body["seed"] % 5]
        return choice(["stop", "length"][body["seed"] % 2], content=opening + prose(body["seed"]))

    fake.respond = respond
    rows = [{"prompt": p, "output": "mine", "finish reason": "x"} for p in ("- a", "@b", "'=c")]
    rows += [{"messages": [{"role": "system", "content": s}, user("Speak.")]} for s in "xy"]
    return generate(rows, tmp_path / "run", server=Server(url=fake.url), n=12, progress=False)


def test_a_run_scores_the_same_in_every_form(run, tmp_path):
    files = [tmp_path / f"all.{suffix}" for suffix in ("csv", "jsonl", "parquet")]
    for path in files:
        export(run, path)
    export(run, tmp_path / "chats.parquet", messages=True)
    frame = run.to_pandas()
    scores = score(run, options=COUNTS)
    assert (scores.num_prompts, scores.group_size, scores.notes) == (5, 12, [])
    for form in [
        *files,
        tmp_path / "chats.parquet",
        run.samples(),
        frame[::-1],
        frame.to_dict("list"),
    ]:
        assert list(score(form, options=COUNTS).sets.values()) == list(scores.sets.values()), form
    assert list(score({"a": run, "b": frame}, frame, COUNTS).sets) == ["a", "b"]


def test_a_smaller_n_hides_no_sample(fake, tmp_path):
    for n in (5, 2):
        run = generate(["a"], tmp_path / "run", server=Server(url=fake.url), n=n)
    scores = score([run], options=COUNTS)
    assert (scores.group_size, scores.notes) == (export(run, tmp_path / "all.csv"), []) == (5, [])


def test_a_column_that_a_template_adds_is_noted(fake, tmp_path):
    rows = [{"prompt": "a", "voice": voice} for voice in "xy"]
    settings = Settings(template="{voice}: {prompt}")
    scores = score(generate(rows, tmp_path, settings, Server(url=fake.url)), options=COUNTS)
    assert scores.group_size == 2
    assert "adds {voice}" in scores.notes[0]


def test_a_fault_in_a_table_names_its_set():
    with pytest.raises(UserError, match='mine:2: "prompt" is empty'):
        score({"mine": pd.DataFrame({"prompt": ["a", None], "text": "x"})})


def test_json_stays_json_on_output_that_is_not_utf8(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "é夜\N{OTTER}", "text": "x"}])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main([str(path), "--metrics", "length", "--json"])
    result = json.loads(sys.stdout.buffer.getvalue())
    assert result["sets"][str(path)]["length"]["per_prompt"] == {"é夜\N{OTTER}": 1}
