"""The package, installed the way users do into a clean environment, serves from any folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import Server

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv") or ROOT / ".tools/bin/uv"


def run(*command):
    subprocess.run(command, check=True)


@pytest.mark.extended
def test_the_wheel_and_a_git_url_serve_from_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python = tmp_path / "env/bin/python"
    run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run(UV, "venv", "--python", sys.executable, "env")
    (wheel,) = tmp_path.glob("*.whl")
    from_wheel = UV, "pip", "install", "-p", python, "-c", ROOT / "requirements.lock", "pip"
    from_git = python, "-m", "pip", "install", "--force-reinstall", "--no-deps"
    for install in (*from_wheel, f"{wheel}[server]"), (*from_git, f"git+{ROOT.as_uri()}"):
        run(*install)
        with Server(command=(str(python.with_name("conformative")), "serve")) as server:
            reply = server.http.post("/v1/completions", json={"prompt": "Once", "min_tokens": 8})
            assert reply.json()["conformative"]["mode"] == "mixed"
            assert reply.json()["choices"][0]["text"].strip()
            assert server.http.get("/playground/").is_success
