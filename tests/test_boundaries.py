"""Dependencies point one way: the evaluation, the client, and then the common package."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SERVER = {"conformative_server", "vllm"}


def imported(path):
    """The packages that a file imports, also inside its functions and by name."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=str(module)):
                yield module
            case ast.Call(ast.Name("import_module" | "__import__"), [ast.Constant(name), *_]):
                yield name


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("eval", SERVER),
        ("client", SERVER | {"conformative_eval"}),
        ("cli", SERVER | {"conformative_eval", "conformative_client", "numpy", "torch"}),
    ],
)
def test_a_package_imports_nothing_above_it(folder, barred):
    found = {
        (name.partition(".")[0], path.name)
        for path in (ROOT / folder).rglob("*.py")
        for name in imported(path)
    }
    assert "conformative" in dict(found)
    assert not [pair for pair in found if pair[0] in barred]
