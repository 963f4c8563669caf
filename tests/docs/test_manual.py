"""The manual's links lead somewhere, its flags exist, and its examples run."""

import ast
import json
import re
import subprocess
from importlib import import_module
from pathlib import Path

import openai
import pandas
import pytest

from conformative import UserError
from conformative_client import generate
from conformative_eval.study.loading import load_study
from conformative_server.pair.config import DEFAULT_INSTRUCT
from tests.docs.pages import OURS, PAGES, ROOT, Page, command_in, parser_of, shell_lines

every_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# The commands that are run, with any flags that spare a large download. The others start a
# server, read a large model or take minutes, so they are only parsed.
RUN = {
    "generate": [],
    "export": [],
    "score": ["--embedder", "sentence-transformers/all-MiniLM-L6-v2"],
}
PLACEHOLDER = re.compile(r"\b[A-Z]{3,}\b|\*")
TABLE = pandas.DataFrame({"prompt": ["A heist", "A duel"] * 2, "text": ["Go", "No", "Ah", "Oh"]})


def check_links(page):
    for link in (link for link in page.links if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / (name or page.path.name)
        assert target.exists(), f"no such file: {link}"
        assert not anchor or anchor in Page(target).anchors, f"no such heading: {link}"


def check_commands(page):
    lines = [words for block in page.blocks for words in shell_lines(*block)]
    for module, arguments in map(command_in, lines):
        if module:
            parser_of(module).parse_args(arguments)
    for code in (code for language, code in page.blocks if language == "sh"):
        subprocess.run(["bash", "-n"], input=code, text=True, check=True)

    # A flag on its own is one of a command's, or of another program that the page shows.
    mentions = [*lines, *(span.split() for span in page.spans if not span.startswith("-"))]
    known = {flag for module in OURS for flag in parser_of(module)._option_string_actions}
    for words in mentions:
        module, arguments = command_in(words)
        flags = set(FLAG.findall(" ".join(word.partition("=")[0] for word in arguments)))
        own = set(parser_of(module)._option_string_actions) if module else flags
        assert flags <= own, f"no such flag: {flags - own} in {words}"
        known |= own
        check_names(words)
    alone = {flag for span in page.spans if span.startswith("-") for flag in FLAG.findall(span)}
    assert alone <= known, f"no such flag: {alone - known}"


def check_names(words):
    """Of targets of `make`, and of files in the repository."""
    if words[:1] == ["make"] and words[1:]:
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), f"no such target: {words}"
    for word in words:
        if found := re.match(r"(benchmarks|deploy|docs|studies|tests)/[\w./*-]+", word):
            assert any(ROOT.glob(found[0])), f"no such file: {word}"


def run_examples(page):
    # An example may go on from the one before it, or from the README's client.
    names = {"client": openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")}
    for language, code in page.blocks:
        code = re.sub(r"(?<=\Wn[ =])\d+", "2", code)  # fewer samples
        if language == "python":
            provide(code)
            run_python(code.replace(DEFAULT_INSTRUCT, "pair"), names)
        elif language == "json":
            json.loads(code)
        elif language == "toml":
            Path("study.toml").write_text(code)
            load_study("study.toml", {})
        for module, arguments in map(command_in, shell_lines(language, code)):
            line = " ".join(arguments)
            if OURS.get(module) in RUN and not PLACEHOLDER.search(line):
                provide(re.sub(r"--out \S+", "", line))
                arguments = [word.replace(DEFAULT_INSTRUCT, "pair") for word in arguments]
                assert import_module(module).main([*arguments, *RUN[OURS[module]]]) == 0


def run_python(code, names):
    tree = ast.parse(code)
    if "conformative_server" in code:  # It would start an engine, so only its imports run.
        tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(tree, "<example>", "exec"), names)


def provide(code):
    """The files that an example expects the reader to have."""
    inputs = re.sub(r"export\(.*", "", code)
    table = TABLE.assign(model_answer=TABLE.text)
    writers = {
        ".csv": lambda path: table.to_csv(path, index=False),
        ".json": lambda path: table.to_json(path, orient="records"),
        ".jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        ".parquet": table.to_parquet,
        ".txt": lambda path: path.write_text("\n".join(table.prompt)),
    }
    for path in map(Path, re.findall(r"(?<![\w/])\w+\.\w+", inputs)):
        if path.suffix in writers and not path.exists():
            writers[path.suffix](path)
    if (folder := re.match(r"runs/\w+", inputs)) and not Path("runs").exists():
        generate(["A heist", "A duel"], folder[0], n=2)


@every_page
def test_links_lead_somewhere(path):
    check_links(Page(path))


@every_page
def test_commands_and_flags_exist(path):
    check_commands(Page(path))


@every_page
def test_examples_run(path, reader):
    run_examples(Page(path))


@pytest.mark.parametrize(
    ("check", "text", "error"),
    [
        (check_links, "[a](gone.md)", "no such file"),
        (check_links, "# Here\n[a](#here) [b](#there)", "no such heading: #there"),
        (check_commands, "```sh\nconformative serve --gama 1\n```", "^2$"),
        (check_commands, "```sh\nconformative export runs/a\n```", "^2$"),
        (check_commands, "| a |\n|---|\n| `--drop-copies` |", "no such flag"),
        (check_commands, "`conformative export --gamma 1`", "no such flag"),
        (check_commands, "`python -m benchmarks.harness`", "no such script"),
        (check_commands, "`make tests`", "no such target"),
        (run_examples, "```sh\nconformative generate a.csv --out a --model b\n```", '"b"'),
        (run_examples, "```python\nclient.responses.create(model='b', input='Hi')\n```", "404"),
    ],
)
def test_a_fault_in_a_page_is_found(check, text, error, reader):
    Path("page.md").write_text(text)
    with pytest.raises((AssertionError, SystemExit, UserError, openai.APIError), match=error):
        check(Page(Path("page.md")))
