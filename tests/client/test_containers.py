"""The same rows in each container, written by that container's own library."""

import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformative import UserError
from conformative_client import Prompt, Run, read_prompts
from tests.client.hub import hub

ROWS = [
    {"id": 1, "prompt": "Señor Müller\u2019s £5 soufflé", "incipit": "He", "level": 2},
    {"id": 2, "prompt": "A naïve ghost", "incipit": None, "level": 3},
]
CLEAN = [
    Prompt(ROWS[0]["prompt"], "1", "He", columns={"level": 2}),
    Prompt(ROWS[1]["prompt"], "2", columns={"level": 3}),
]
FRAME = pd.DataFrame(ROWS)
JSONL = FRAME.to_json(orient="records", lines=True).encode()


WRITERS = {
    "p.parquet": FRAME.to_parquet,
    "P.XLSX": lambda path: FRAME.to_excel(path, index=False, startrow=2, engine="openpyxl"),
    "p.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSONL)),
    "p.json.bz2": lambda path: path.write_bytes(bz2.compress(json.dumps(ROWS).encode())),
    "p.jsonl.xz": lambda path: path.write_bytes(lzma.compress(JSONL)),
    "p.jsonl.zst": lambda path: path.write_bytes(pa.compress(JSONL, "zstd", asbytes=True)),
    "powershell.json": lambda path: path.write_text(json.dumps(ROWS), "utf-16"),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
}
TABLES = {
    "pandas": lambda: FRAME,
    "pandas with an index": lambda: FRAME.set_index("id"),
    "pandas with NA": FRAME.convert_dtypes,
    "named tuples": lambda: FRAME.itertuples(index=False),
    "numpy": lambda: FRAME.to_records(index=False),
    "arrow": lambda: pa.Table.from_pylist(ROWS),
    "data set": lambda: datasets.Dataset.from_list(ROWS),
    "splits": lambda: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)),
    "dicts": lambda: iter(ROWS),
    "columns": lambda: FRAME.to_dict("list"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_gives_the_same_prompts(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_prompts(tmp_path / name) == CLEAN


@pytest.mark.parametrize("kind", TABLES)
def test_a_tables_rows_are_the_prompts(sample, kind):
    samples = sample(TABLES[kind](), concurrency=1).samples()
    assert [(s.prompt_id, s.prompt, s.incipit, s.columns) for s in samples] == [
        (p.id, p.prompt, p.incipit, p.columns) for p in CLEAN
    ]


@pytest.mark.parametrize("column", [pd.Series, pa.array])
def test_one_column_is_a_list_of_prompts(sample, column):
    assert sorted(s.prompt for s in sample(column(["a", "b"])).samples()) == ["a", "b"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"idea": ["a"]}), r'table:1: no "prompt" field \(found: idea\)'),
        (pd.DataFrame({"prompt": ["a", None], "n": [1, 2]}), 'table:2: "prompt" is empty'),
        (pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), 'two columns are named "prompt"'),
        (pd.DataFrame({"prompt": []}), "holds no prompts"),
        (pd.Series(["a", None]), "prompt 2: expected a text"),
        ({"prompt": "a"}, r"pass \[row\]"),
        ("Write a story. " * 40, "no such file"),
        (7, "but got int"),
        (io.StringIO('{"prompt": "a"}'), "expected a path, .* but got StringIO"),
    ],
)
def test_a_bad_table_is_refused(sample, fake, table, message):
    with pytest.raises(UserError, match=message):
        sample(table)
    assert not fake.bodies


def test_chats_come_out_of_parquet_as_they_went_in(tmp_path):
    chats = [[{"role": "user", "content": "a", "name": "Ann"}], [{"role": "user", "content": "b"}]]
    pd.DataFrame({"messages": chats}).to_parquet(path := tmp_path / "p.parquet")
    for source in (path, pd.read_parquet(path)):
        assert [prompt.messages for prompt in read_prompts(source)] == chats


@pytest.mark.parametrize(
    ("name", "separator", "encoding", "texts"),
    [
        ("p.csv", ";", "cp1252", list(FRAME.prompt)),
        ("p.csv", ",", "cp1252", ["Plain"] * 2000 + ["A piñata \u2013 at last"]),
        ("p.csv", ",", "utf-8", ["Plain"] * 2000 + ["A piñata"]),
        ("p.csv", ";", "cp1251", ["Напиши рассказ про жёлтую лодку"]),
        ("p.csv", ",", "cp932", ["灯台守についての短い物語を書いてください"]),
        ("p.csv", ",", "gb18030", ["请写一个关于灯塔看守人的小故事"]),
        ("p.txt", "\t", "utf-16", ["Two\nlines, 夜", 'A "duel"']),
    ],
)
def test_excels_encodings_open(tmp_path, name, separator, encoding, texts):
    frame = pd.DataFrame({"prompt": texts, "n": 1})
    frame.to_csv(tmp_path / name, sep=separator, encoding=encoding, index=False)
    assert [prompt.prompt for prompt in read_prompts(tmp_path / name)] == texts


@pytest.mark.parametrize("top", ["Prompt\n", "Ideas\t\n\t\nPrompt\tNote\n"])
def test_a_sheet_saved_as_text_has_a_header(tmp_path, top):
    (path := tmp_path / "p.txt").write_text(f"{top}A duel\nquestion\n")
    assert [prompt.prompt for prompt in read_prompts(path)] == ["A duel", "question"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(text=st.text(st.characters(categories=("Ll", "Lo", "So", "Pd")), min_size=1))
def test_utf8_is_never_taken_for_a_code_page(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(f"prompt,x\na,{text}", "utf-8")
    assert read_prompts(path)[0].columns == {"x": text}


def test_a_workbooks_sheet_is_found_or_named(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "p.xlsx"
    book.active.append(["Read me first"])
    for title in ("Sea", "Sky"):
        for row in (["Ideas"], [], ["Prompt"], [title], [], [1984]):
            (book[title] if title in book else book.create_sheet(title)).append(row)
        book.save(path)
        if title == "Sea":
            assert [prompt.prompt for prompt in read_prompts(path)] == ["Sea", "1984"]
    with pytest.raises(UserError, match="--split: Sea, Sky"):
        read_prompts(path)
    assert [prompt.prompt for prompt in read_prompts(path, split="Sky")] == ["Sky", "1984"]


def test_a_folder_of_splits_is_a_data_set(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "test.jsonl").write_text('{"prompt": "b"}\n')
    assert [read_prompts(tmp_path, split=s)[0].prompt for s in (None, "test")] == ["a", "b"]
    with pytest.raises(UserError, match=r'no split "dev"\. Choose with --split: train, test'):
        read_prompts(tmp_path, split="dev")


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/typo", "dta/prompts.csv"):
        with pytest.raises(UserError, match="no such file or folder"):
            read_prompts(name)


def test_a_data_set_on_the_hub_is_read_by_name_without_torch(fake, tmp_path):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n  - split: test\n    path: {name}.parquet\n"
        for name in ("easy", "hard")
    )
    files = {
        "README.md": f"{card}---\n",
        "easy.parquet": FRAME[:1].to_parquet(),
        "hard.parquet": FRAME.to_parquet(),
    }
    code = (
        "import sys; from conformative.__main__ import main\n"
        "sys.exit(main() or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "generate", "org/ideas:hard", "--url", fake.url]
    with hub("org/ideas", files) as url:
        own = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        env = os.environ | own | {"HF_HUB_OFFLINE": "0", "USE_TORCH": "0"}  # as if it were absent
        subprocess.run([*command, "--out", "run"], cwd=tmp_path, env=env, check=True)
    assert list(Run(tmp_path / "run").to_pandas().prompt) == list(FRAME.prompt)
