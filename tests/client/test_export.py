import csv
import json

import pytest

from conformative import UserError
from conformative_client import Prompt, Run, Shard, export


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_shards_merge_in_the_order_of_the_input(sample, tmp_path):
    prompts = list("abcdefghijkl")
    runs = [sample(prompts, tmp_path / str(i), n=2, shard=Shard(i, 2)) for i in (2, 1)]
    assert export(runs, tmp_path / "all.jsonl") == 24
    lines = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    stored = [s.model_dump() for run in runs for s in run.samples()]
    assert lines == sorted(stored, key=lambda s: (s["prompt"], s["index"]))


def test_a_table_has_every_column_and_whole_texts(sample, fake, tmp_path):
    text = 'Café, "Luna";\r\n\n夜'
    fake.respond = lambda body: text
    run = sample([Prompt("a", columns={"tags": ["x"]}), Prompt("b", columns={"score": "-1.5"})])
    export([run], tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [(row["text"], row["tags"], row["score"]) for row in table(tmp_path / "all.csv")] == [
        (text, '["x"]', ""),
        (text, "", "-1.5"),
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "- a list", "@SUM(A1)", "\tx", " \n=1", "-1+1"])
def test_text_stays_text_in_a_spreadsheet(sample, fake, tmp_path, text):
    fake.respond = lambda body: text
    export([sample([Prompt(text, columns={text: text})])], tmp_path / "all.csv")
    (row,) = table(tmp_path / "all.csv")
    assert row["text"] == row["prompt"] == row[f"'{text}"] == f"'{text}"


def test_runs_that_do_not_belong_together_are_refused(sample, tmp_path):
    run, other = sample(), sample(out=tmp_path / "other", gamma=0.1)
    with pytest.raises(UserError, match=r"gamma was 0\.5, now 0\.1"):
        export([run, other], tmp_path / "all.csv")
    with pytest.raises(UserError, match="both hold sample 0 of prompt 1"):
        export([run, run], tmp_path / "all.csv")
    with pytest.raises(UserError, match="not a run folder"):
        export([Run(tmp_path)], tmp_path / "all.csv")
    assert not (tmp_path / "all.csv").exists()


def test_no_file_is_overwritten_by_accident(sample, out, tmp_path):
    run, target = sample(), tmp_path / "prompts.csv"
    target.write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        export([run], target)
    assert target.read_text() == "mine"
    export([run], target, overwrite=True)
    assert len(table(target)) == 1
    with pytest.raises(UserError, match="part of a run"):
        export([run], out / "samples.jsonl", overwrite=True)
