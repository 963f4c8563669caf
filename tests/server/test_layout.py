"""The rules of docs/architecture.md on who may import what."""

import ast
import sys
from pathlib import Path

import pytest

import conformative_server

ROOT = Path(conformative_server.__file__).parent


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_method_imports_only_torch():
    outside = (name for name in imports("decoding") if ".decoding." not in name)
    assert {name.partition(".")[0] for name in outside} - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("pair", {"decoding"}),
        ("engine", {"decoding", "pair", "hooks"}),
        ("api", {"decoding", "pair", "hooks", "engine"}),
        ("commands", {"decoding", "pair", "api", "environment"}),
    ],
)
def test_imports_point_one_way(folder, allowed):
    used = {name.split(".")[1] for name in imports(folder) if name.startswith(f"{ROOT.name}.")}
    assert used - {folder} <= allowed
