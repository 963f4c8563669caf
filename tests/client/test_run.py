"""Run folders of format 1, as an earlier release wrote them."""

import json
import shutil
from pathlib import Path

import pytest

from conformative_client import Run, export, read_prompts


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_exports_whole(old):
    stored = sorted(lines(old / "run/samples.jsonl"), key=lambda s: (s["prompt_id"], s["index"]))
    assert export([Run(old / "run")], old / "all.jsonl") == 9
    assert lines(old / "all.jsonl") == stored
    assert list(Run(old / "run").to_pandas().text) == [sample["text"] for sample in stored]


@pytest.mark.parametrize("fields", [False, True])
def test_it_resumes_and_avoids_the_samples_that_it_has(sample, fake, old, fields):
    path = old / "run/samples.jsonl"
    whole = lines(path)
    kept = [line for line in whole if line["index"] == 0]
    path.write_text("".join(json.dumps(line) + "\n" for line in kept))
    options = {"top_k": 40, "spread": 0.5}
    prompts = read_prompts(old / "prompts.jsonl", last_reply="continue")
    sample(prompts, old / "run", n=3, **(options if fields else {"extra_body": options}))
    assert sorted(body["avoid"] for body in fake.bodies) == sorted(
        [line["text"].removeprefix(line["incipit"])] for line in kept
    )
    assert lines(path)[:3] == kept
    drawn = {"text": 0, "seed": 0, "completion_tokens": 0}
    assert {str(line | drawn) for line in lines(path)} == {str(line | drawn) for line in whole}


def test_tasks_that_were_begun_from_one_column_go_on_so(sample, fake, old):
    prompts = read_prompts(old / "tasks.jsonl", "instruction")
    run = sample(prompts, old / "tasks", n=2, template="{prompt} It is: {input}", concurrency=1)
    sent = ["Name this boat. It is: A red tug", "Name this boat. It is: A slow barge"]
    assert [body["messages"][0]["content"] for body in fake.bodies] == sent
    assert [s.seed for s in run.samples()] == [1988177998, 1794022449, 1988177999, 1794022450]
    export(run, old / "chats.jsonl", messages=True)
    assert [row["messages"][0]["content"] for row in lines(old / "chats.jsonl")][::2] == sent
