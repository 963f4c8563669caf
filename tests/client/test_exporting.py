import csv
import json

import datasets
import pandas as pd
import pyarrow.json
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformative import UserError
from conformative_client import Prompt, Run, Shard, export
from conformative_client.spreadsheet import guarded, unguarded
from tests.client.fake import choice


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


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("'=-@1. \ta"))
def test_the_guard_against_formulas_can_be_undone(text):
    assert unguarded(guarded(text)) == text


def test_parquet_and_a_frame_keep_the_users_columns(sample, fake, tmp_path):
    fake.respond = lambda body: "Done."
    rows = [
        {"instruction": "Fix it.", "input": "A tap", "level": 1, "odd": 1, "meta": {"a": [1]}},
        {"instruction": "Fix it.", "input": "A door", "level": 2.5, "odd": "x", "text": "Mine"},
    ]
    run = sample(rows)
    export(run, tmp_path / "all.parquet")
    for frame in (pd.read_parquet(tmp_path / "all.parquet"), run.to_pandas()):
        assert list(frame.prompt) == ["Fix it.\n\nA tap", "Fix it.\n\nA door"]
        assert (list(frame.instruction), list(frame.input)) == (
            ["Fix it."] * 2,
            ["A tap", "A door"],
        )
        assert (list(frame.level), list(map(str, frame.odd))) == ([1, 2.5], ["1", "x"])
        assert (frame.text[1], frame.input_text[1], list(frame.meta[0]["a"])) == (
            "Done.",
            "Mine",
            [1],
        )


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.parquet"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1, 2.5], [None, 1, 2.5]),
        ([2**60 + 1, 1, 0.5], [str(2**60 + 1), "1", "0.5"]),
        (["a", 1, ["b"]], ["a", "1", '["b"]']),
        ([{}, None, {}], ["{}", None, "{}"]),
    ],
)
def test_a_late_row_may_change_a_columns_type(
    sample, tmp_path, monkeypatch, capsys, name, values, expected
):
    monkeypatch.setattr("conformative_client.exporting.schema._BATCH_ROWS", 1)
    run = sample([{"prompt": "a", "x": value} for value in values])
    export(run.path, tmp_path / name, messages=True)
    read = pyarrow.json.read_json if name.endswith("jsonl") else pyarrow.parquet.read_table
    assert read(tmp_path / name)["x"].to_pylist() == expected
    assert ('"x", so it is written as text' in capsys.readouterr().err) == (values != expected)


@pytest.mark.parametrize(("suffix", "loader"), [("jsonl", "json"), ("parquet", "parquet")])
def test_chats_load_as_they_were_sent(sample, fake, tmp_path, suffix, loader):
    fake.respond = lambda body: " fell."
    rows = [
        {"prompt": "Rain", "incipit": "It", "lang": "en", "input_lang": "fr", "label": 1},
        {"instruction": "Snow", "system": "Be cold.", "lang": "de", "label": "x"},
    ]
    run = sample(rows, template="{prompt} ({lang})", system="Be brief.", concurrency=1)
    export(run, path := tmp_path / f"chats.{suffix}", messages=True)
    builder = getattr(datasets.Dataset, f"from_{loader}")
    loaded = builder(str(path), cache_dir=str(tmp_path / "cache"))
    assert [chat[:2] for chat in loaded["messages"]] == [b["messages"][:2] for b in fake.bodies]
    assert [chat[2:] for chat in loaded["messages"]] == [
        [{"role": "assistant", "content": text}] for text in ("It fell.", " fell.")
    ]
    assert (list(loaded["lang"]), list(loaded["source_label"])) == (["en", "de"], ["1", "x"])
    assert not {"prompt", "label", "text"} & set(loaded.column_names)


def test_duplicates_and_cut_off_replies_are_dropped_and_counted(sample, fake, tmp_path, capsys):
    fake.script = [choice("length", content="Hi"), "Hi", " Hi\n", "Ho", "Hi", "Hi", "Ha", "He"]
    rows = [{"system": who, "instruction": "Speak."} for who in ("A crow", "A mole")]
    run, path = sample(rows, n=4, concurrency=1, progress=False), tmp_path / "kept.csv"
    assert export(run, path, drop_duplicates=True, drop_cut_off=True) == 5
    assert [row["text"] for row in table(path)] == ["Hi", "Ho", "Hi", "Ha", "He"]
    assert capsys.readouterr().err == "Dropped cut-off replies: 1.\nDropped duplicates: 2.\n"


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
