"""Reads the manual's pages, and finds the parsers of the commands that they show."""

import argparse
import re
import runpy
import shlex
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from markdown_it import MarkdownIt

from conformative.__main__ import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")} - {ROOT / "CHANGELOG.md"})
OURS = {command.module: name for name, command in COMMANDS.items()}
COMMAND = re.compile(
    r"(?:^|(?<!--entrypoint) )conformative ([a-z]+)|python -m ((?:benchmarks|tests)\.\S+)"
)
# Other ways to reach our parsers.
ALIASES = {"vllm serve": "conformative serve", "compose run --rm evaluate": "conformative run"}


class Page:
    def __init__(self, path):
        self.path = path
        tokens = MarkdownIt().enable("table").parse(path.read_text())
        inline = [child for token in tokens for child in token.children or []]
        self.blocks = [(token.info, token.content) for token in tokens if token.type == "fence"]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [link for t in inline if (link := t.attrGet("href") or t.attrGet("src"))]
        titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
        self.anchors = {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}


def shell_lines(language, code):
    lines = code.replace("\\\n", "").splitlines(keepends=True)
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    pending = ""
    for line in lines if language in ("sh", "console") else []:
        try:
            words = shlex.split(pending := pending + line, comments=True)
        except ValueError:  # A quotation goes on in the next line.
            continue
        pending = ""
        yield words
    assert not pending, f"unclosed quotation: {pending}"


def command_in(words):
    """The module of one of our commands or scripts and its arguments, or else no module."""
    line = shlex.join(words)
    for alias, command in ALIASES.items():
        line = line.replace(alias, command)
    found = COMMAND.search(line)
    if not found:
        return None, words
    assert found[2] or found[1] in COMMANDS, f"no such command: {line}"
    return found[2] or COMMANDS[found[1]].module, shlex.split(line[found.end() :])


class Built(Exception):
    """Carries a parser out of a program that is about to use it."""


@cache
def parser_of(module):
    def escape(parser, *_, **__):
        raise Built(parser)

    spec = find_spec(module)
    source = Path(spec.origin).read_text() if spec else ""
    assert module in OURS or "__main__" in source, f"no such script: {module}"
    if not re.search(r"\bparse\w*\(", source):  # It reads `sys.argv`.
        parser = argparse.ArgumentParser(module)
        parser.add_argument("arguments", nargs="*")
        return parser
    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", escape):
            if module in OURS:
                command = import_module(module)
                getattr(command, "parse", command.main)([])  # `serve` sets up before it parses.
            else:
                runpy.run_path(spec.origin, run_name="__main__")
    except Built as built:
        return built.args[0]
    raise AssertionError(f"{module} parsed no arguments")
