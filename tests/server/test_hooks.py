import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from conformative_server import hooks

UNTOUCHED_UNTIL_A_PAIR_ARRIVES = """
import pickle
from pkgutil import resolve_name
from vllm.plugins import load_general_plugins
from conformative_server.engine.towers import Towers
from conformative_server.hooks import HOOKS

def hooked():
    return [resolve_name(h.target).__code__.co_filename.endswith("hooks.py") for h in HOOKS]

load_general_plugins()
assert not any(hooked())
pickle.loads(pickle.dumps(Towers(None, None, None, None)))
assert hooked() == [not hook.workers_only for hook in HOOKS]
"""


def test_each_hook_names_a_wrapper_and_a_test_that_exist():
    tests = "".join(file.read_text() for file in Path(__file__).parent.rglob("test_*.py"))
    for hook in hooks.HOOKS:
        assert callable(resolve_name(f"conformative_server.{hook.wrapper}"))
        assert f"def {hook.test}(" in tests


def test_a_missing_target_stops_start_up(monkeypatch):
    gone = hooks.HOOKS[0]._replace(target="vllm.config:SchedulerConfig.gone")
    monkeypatch.setattr(hooks, "HOOKS", [gone])
    with pytest.raises(AttributeError, match="gone"):
        hooks.install()


def test_vllm_is_untouched_until_a_pair_arrives():
    subprocess.run([sys.executable, "-c", UNTOUCHED_UNTIL_A_PAIR_ARRIVES], check=True)
