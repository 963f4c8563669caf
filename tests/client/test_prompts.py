import csv
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformative import UserError
from conformative_client import Prompt, read_prompts
from conformative_client.prompts import input_hash

ROWS = [
    {"id": "a", "prompt": "A heist, at noon", "incipit": "The vault", "genre": "crime"},
    {"id": "b", "prompt": 'Café "Luna"\nat night', "incipit": "", "genre": "love"},
]
CLEAN = [
    Prompt("A heist, at noon", "a", "The vault", columns={"genre": "crime"}),
    Prompt('Café "Luna"\nat night', "b", columns={"genre": "love"}),
]
CSV = (
    'id,prompt,incipit,genre\na,"A heist, at noon",The vault,crime\n'
    'b,"Café ""Luna""\nat night",,love\n'
)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def separated_by(separator):
    return re.sub(",(?! )", separator, CSV)


@pytest.fixture
def read(tmp_path):
    def call(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(path, **options)

    return call


SAVED = {
    "clean.csv": CSV,
    "excel.csv": "\ufeff" + separated_by(";").replace("\n", "\r\n"),
    "hint.csv": "sep=;\n" + separated_by(";"),
    "tabs.tsv": separated_by("\t"),
    "tabs.csv": separated_by("\t"),
    "spaced.csv": separated_by(", "),
    "CAPITALS.CSV": CSV.replace("id,prompt,incipit", "ID,Prompt,INCIPIT"),
    "title.csv": "Story ideas,,,\nExported today\n\n" + CSV,
    "title-like-a-column.csv": "Prompt\n\n" + CSV,
    "empty-rows.csv": CSV.replace("crime\n", "crime\n,,,\n\n") + ",,,\n",
    "empty-columns.csv": re.sub("(genre|crime|love)", r"\1,,", CSV),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name):
    prompts = read(name, SAVED[name])
    assert prompts == CLEAN
    assert input_hash(prompts) == input_hash(CLEAN)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Rain, again\n\n  A duel \r\n"),
        ("p.csv", "prompt\nRain, again\nA duel\n"),
        ("p.csv", 'prompt\n"Rain, again"\nA duel\n'),
        ("p.json", '["Rain, again", "A duel"]'),
    ],
)
def test_bare_prompts_are_numbered(read, name, content):
    assert read(name, content) == [Prompt("Rain, again", "1"), Prompt("A duel", "2")]


def test_a_prompt_that_lists_a_columns_name_is_no_header(read):
    assert read("p.csv", "prompt\nmind, body, soul\n") == [Prompt("mind, body, soul", "1")]


def test_roles_match_in_any_letter_case(read):
    (prompt,) = read("p.jsonl", '{"messages": [{"role": " USER", "content": "Rain"}]}')
    assert (prompt.prompt, prompt.messages) == ("Rain", [{"role": "user", "content": "Rain"}])


def test_prompt_field_names_another_column(read):
    assert read("p.csv", "Idea,prompt\nRain,old\n", prompt_field="idea") == [
        Prompt("Rain", "1", columns={"prompt": "old"})
    ]


def test_a_final_assistant_turn_is_the_incipit(read):
    turns = [{"role": "user", "content": "Rain"}, {"role": "assistant", "content": "It fell"}]
    expected = [Prompt("Rain", "7", "It fell", turns[:1])]
    assert read("p.jsonl", json.dumps({"id": 7, "messages": turns})) == expected
    cell = json.dumps(turns).replace('"', '""')
    assert read("p.csv", f'id,messages\n7,"{cell}"') == expected


def test_an_openai_batch_line_keeps_its_id_endpoint_and_fields(read):
    body = {"model": "other", "prompt": "Once", "max_tokens": 9}
    line = {"custom_id": "r1", "method": "POST", "url": "/v1/completions", "body": body}
    assert read("p.jsonl", json.dumps(line)) == [
        Prompt("Once", "r1", body={"max_tokens": 9}, format="completion")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id;text\n1;a\n", r':1: no "prompt" field \(found: id, text\).*--prompt-field'),
        ("p.csv", "title,body\na,b\n", r':2: no "prompt" field \(found: title, body\)'),
        ("p.csv", 'id,prompt\n1,"two\nlines"\n2,a,b\n', ":4: 3 cells under 2 column names"),
        ("p.csv", 'id,prompt\n1,"open\n2,b\n', ":2: unexpected end of data"),
        ("p.csv", "id,prompt\n1,a\n2,\n", ':3: "prompt" is empty'),
        ("p.csv", "id,prompt\n1,a\n1,b\n", r':3: .*p.csv:2 has the id "1" too'),
        ("p.csv", "prompt,Prompt\na,b\n", 'two fields are named "prompt"'),
        ("p.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("p.csv", "prompt\n", "holds no prompts"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}\n', ":3: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}\n', r':2: no "prompt" field \(found: text\)'),
        ("p.jsonl", '{"prompt": {"a": 1}}', ':1: "prompt" must be text'),
        ("p.jsonl", '{"messages": ["hi"]}', ':1: "messages" must be a JSON list'),
        ("p.jsonl", '{"messages": [{"role": "human", "content": "a"}]}', 'no "user" turn'),
        ("p.jsonl", '{"url": "/v1/embeddings", "body": {}}', ':1: "url" is /v1/embeddings'),
        ("p.json", '[\n{"prompt": "a"},\n\n7\n]', ":4: expected a JSON object, found 7"),
        ("p.xlsx", "PK", "unknown file type"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.text("ab ,;\t|\"'\né\u2028").map(str.strip).filter(bool), min_size=1),
    separator=st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "prompt"), *enumerate(texts)])
    assert [prompt.prompt for prompt in read_prompts(path)] == texts


def test_a_header_may_spell_a_column_in_words(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("Prompt,Base Prompt\nA duel,At dawn\n")
    assert [prompt.base_prompt for prompt in read_prompts(path)] == ["At dawn"]
