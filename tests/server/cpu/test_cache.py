"""The cache of compiled kernels is used, and is never stale."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

from conformative_server import cpu

CALLER = """
from conformative_server.cpu.simd import kernel, splat, total

@kernel
def lanes():
    return total(splat(1))

print(lanes(), sum(lanes.stats.cache_hits.values()))
"""


def test_an_edit_to_what_a_kernel_calls_takes_effect(tmp_path):
    source = Path(cpu.__file__).parents[1]
    copy = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.nb?"))
    (copy / "cpu/caller.py").write_text(CALLER)
    (tmp_path / "torch.py").write_text("float32, bfloat16 = range(2)")  # quicker to import

    def result_and_hits(cache="cache"):
        command = [sys.executable, "-m", "conformative_server.cpu.caller"]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    assert result_and_hits() == ["32.0", "0"]
    assert result_and_hits() == ["32.0", "1"]
    simd = copy / "cpu/simd.py"
    simd.write_text(simd.read_text().replace("(lambda b, x: x)", "(lambda b, x: b.fadd(x, x))"))
    assert result_and_hits() == ["64.0", "0"]

    assert result_and_hits(cache="torch.py/unwritable") == ["64.0", "0"]
    assert not list(copy.rglob("*.nbi"))  # numba's own fallback, which could go stale


def test_only_a_first_start_compiles_in_the_background(tmp_path, monkeypatch):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "new"), "CONFORMATIVE_DEVICE": "cpu"}
    monkeypatch.setattr(os, "environ", os.environ | settings)
    monkeypatch.setattr(subprocess, "Popen", launch := Mock())
    for _ in range(2):
        assert cpu.platform()
    launch.assert_called_once_with([sys.executable, "-m", "conformative_server.cpu"])
