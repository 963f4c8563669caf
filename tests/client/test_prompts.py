import csv
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformative import UserError
from conformative_client import Prompt, read_prompts
from conformative_client.conversations import text_of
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


ANSWERED = [{"role": "user", "content": "Rain"}, {"role": "assistant", "content": "It fell"}]
QUOTED = json.dumps(ANSWERED).replace('"', '""')
SHAREGPT = [{"from": "human", "value": "Rain"}, {"from": "gpt", "value": "It fell"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", json.dumps({"id": 7, "messages": ANSWERED})),
        ("p.jsonl", json.dumps({"id": 7, "prompt": ANSWERED})),
        ("p.jsonl", json.dumps({"id": 7, "conversations": SHAREGPT})),
        ("p.csv", f'id,messages\n7,"{QUOTED}"'),
    ],
)
def test_a_chat_that_ends_in_an_answer_needs_its_meaning_named(read, name, content):
    with pytest.raises(UserError, match=r"--last-reply replace.*--last-reply continue"):
        read(name, content)
    asked = ANSWERED[:1]
    assert read(name, content, last_reply="continue") == [Prompt("Rain", "7", "It fell", asked)]
    assert read(name, content, last_reply="replace") == [
        Prompt("Rain", "7", "", asked, columns={"replaced_reply": "It fell"})
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Sum up.", "input": "A war", "output": "x"}, ["user: Sum up.\n\nA war"]),
        ({"Instruction": "Sum up.", "Input": ""}, ["user: Sum up."]),
        ({"instruction": "Sum up.", "input": float("nan")}, ["user: Sum up."]),
        ({"instruction": "Sum up.", "context": "A war"}, ["user: Sum up.\n\nA war"]),
        ({"input": "Sum up.", "output": "x"}, ["user: Sum up."]),
        ({"system_prompt": "Be dry.", "question": "Why?"}, ["system: Be dry.", "user: Why?"]),
        (
            {"instruction": "More", "history": [["Rain", "It fell"]]},
            ["user: Rain", "assistant: It fell", "user: More"],
        ),
        (
            {"conversations": [*SHAREGPT, {"from": "human", "value": "More"}]},
            ["user: Rain", "assistant: It fell", "user: More"],
        ),
        ({"conversations": SHAREGPT[:1], "system": "Be dry."}, ["system: Be dry.", "user: Rain"]),
        ({"question_id": 4, "turns": ["Rain", "Shorter"]}, ["user: Rain"]),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "value": "Rain"}]}]},
            ["user: Rain"],
        ),
    ],
)
def test_the_usual_shapes_need_no_flag(read, row, expected):
    (prompt,) = read("p.jsonl", json.dumps(row))
    turns = prompt.messages or [{"role": "user", "content": prompt.prompt}]
    assert [f"{turn['role']}: {text_of(turn)}" for turn in turns] == expected


def test_naming_the_instruction_keeps_its_input(read):
    (prompt,) = read("p.csv", "instruction,input\nSum up.,A war\n", prompt_field="instruction")
    assert prompt.prompt == "Sum up.\n\nA war"


@pytest.mark.parametrize("other", ["question", "input", "system"])
def test_a_column_that_may_belong_to_the_prompt_is_mentioned_once(read, capsys, other):
    assert [p.prompt for p in read("p.csv", f"prompt,{other}\na,b\nc,d\n")] == ["a", "c"]
    assert capsys.readouterr().err.count(f'"{other}" is no') == 1


def test_a_system_column_beside_messages_gets_the_remedy_for_a_chat(read, capsys):
    turns = [{"role": "user", "content": "Rain"}]
    (prompt,) = read("p.jsonl", json.dumps({"messages": turns, "system": "Be brief."}))
    assert (prompt.messages, prompt.columns) == (turns, {"system": "Be brief."})
    assert "put it in a turn" in capsys.readouterr().err


def test_a_chat_that_was_saved_as_text_is_mentioned(read, capsys):
    (prompt,) = read("p.csv", f'prompt\n"{QUOTED}"')
    assert prompt.prompt == json.dumps(ANSWERED)
    assert 'name the column "messages"' in capsys.readouterr().err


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
        ("p.jsonl", '{"prompt": "café"}'.encode("cp1252"), "Save it as UTF-8"),
        ("p.tsv", 'id\tprompt\n1\t"Go\n2\tb\n3\tc"\n', ":2: a quote opens here .* on line 4"),
        ("p.csv", 'prompt,id\n"Go,1\nstop",2\n', ":2: a quote opens here .* on line 3"),
        ("p.csv", "question,instruction\na,b\n", ":2: both .* --prompt-field"),
        ("p.jsonl", '{"prompt": NaN}', ':1: "prompt" is empty'),
        ("p.jsonl", '{"messages": [{"role": "user", "content": ""}]}', "last turn is empty"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": [{}]}]}', 'part with no "text"'),
        pytest.param("p.json", "[" * 100_000, ":1: .*nested over 100 deep", id="deep"),
        pytest.param("p.jsonl", f'"a"\n{{"x": {"[" * 150}{"]" * 150}}}', ":2: .*nested", id="150"),
        pytest.param("p.jsonl", f'{{"id": {"7" * 5000}}}', "thousands of digits", id="digits"),
        pytest.param("p.csv", f"messages\n{'[' * 100_000}", "must be a JSON list", id="deep cell"),
        ("p.csv", "prompt\n", "holds no prompts"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b",}\n', ":3: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}\n', r':2: no "prompt" field \(found: text\)'),
        ("p.jsonl", '{"prompt": {"a": 1}}', ':1: "prompt" must be text'),
        ("p.jsonl", '{"messages": ["hi"]}', ':1: "messages" must be a JSON list'),
        ("p.jsonl", '{"messages": [{"role": "me", "content": "a"}]}', 'no "user" turn'),
        ("p.jsonl", '{"url": "/v1/embeddings", "body": {}}', ':1: "url" is /v1/embeddings'),
        ("p.json", '[\n{"prompt": "a"},\n\n7\n]', ":4: expected a JSON object, found 7"),
        ("p.xlsx", "PK", "not a readable workbook"),
        ("p.parquet", "PAR1", "not readable as Parquet"),
        ("p.jsonl.gz", b"\x1f\x8b\x08", "cannot be read"),
        ("p.docx", "PK", "unknown file type"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.text("ab ,;\t|\"'\né\u2028").map(str.strip).filter(bool), min_size=1),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows([("id", "prompt"), *enumerate(texts)])
    try:
        assert [prompt.prompt for prompt in read_prompts(path)] == texts
    except UserError as error:  # only a cell whose next line could be a row is ambiguous
        assert "a quote opens here" in str(error) and quoting == csv.QUOTE_MINIMAL
        assert any(separator in text.partition("\n")[2] for text in texts)


def test_a_header_may_spell_a_column_in_words(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("Prompt,Base Prompt\nA duel,At dawn\n")
    assert [prompt.base_prompt for prompt in read_prompts(path)] == ["At dawn"]
