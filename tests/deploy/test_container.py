"""What a container would run, without Docker: the install step, the command, the health check."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from conformative_server.environment import visible_gpus
from conformative_server.pair.config import DEFAULT_INSTRUCT
from conformative_server.pair.families import default_base
from tests.deploy.files import ROOT, compose, container, instructions, tool

pytestmark = pytest.mark.extended

BIN = Path(sys.executable).parent
HEALTH_CHECK = json.loads(instructions("server")["HEALTHCHECK"][0].partition("CMD")[2])


@contextmanager
def started(service, home, settings=""):
    """Start a service where its loopback interface is the only network.

    Gives the process, and a function that runs a command beside it.
    """
    isolate = [tool("unshare"), "--net", "--map-root-user"]
    if subprocess.run([*isolate, tool("ip"), "link", "set", "lo", "up"]).returncode:
        pytest.skip("network namespaces are not allowed here")
    command, env = container(compose(settings)["services"][service])
    env = {name: value.replace("/home/vllm", str(home)) for name, value in env.items()}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    script = 'ip link set lo up && echo && exec "$@" >server.log 2>&1'
    with subprocess.Popen(
        [*isolate, "sh", "-c", script, "sh", *command], cwd=home, env=env, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline()  # The namespace exists now.
        enter = ["nsenter", f"--target={process.pid}", "--net", "--user", "--preserve-credentials"]
        try:
            yield process, lambda *c: subprocess.run([*enter, *c], capture_output=True, text=True)
        finally:
            process.terminate()


def test_the_cpu_service_turns_healthy_mixes_feeds_the_dashboard_and_stops(tmp_path):
    for model in DEFAULT_INSTRUCT, default_base(DEFAULT_INSTRUCT):
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with started("cpu", tmp_path, "VLLM_API_KEY=abc") as (process, beside):
        assert beside(*HEALTH_CHECK).returncode != 0
        deadline = time.monotonic() + 600
        while beside(*HEALTH_CHECK).returncode:
            alive = process.poll() is None and time.monotonic() < deadline
            assert alive, (tmp_path / "server.log").read_text()
            time.sleep(1)
        curl, url = ["curl", "--fail", "--noproxy", "*"], "http://127.0.0.1:8000"
        assert "401" in beside(*curl, f"{url}/metrics").stderr
        curl += ["--oauth2-bearer", "abc"]
        body = json.dumps({"prompt": "Once", "max_tokens": 4, "gamma": 0.3})
        reply = beside(*curl, "--json", body, f"{url}/v1/completions").stdout
        assert json.loads(reply)["conformative"]["gamma"] == 0.3
        metrics = beside(*curl, f"{url}/metrics").stdout
    assert process.returncode == 0

    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        for name in re.findall(r"vllm:\w+|\w+_total", query):
            sample = re.search(rf"^{name}\{{.*", metrics, re.MULTILINE)
            assert sample, name
            assert all(f"{label}=" in sample[0] for label in re.findall(r"by \((\w+)\)", query))


@pytest.mark.parametrize(
    ("service", "settings", "reason"),
    [("server", "", "No GPU is visible"), ("cpu", "BIND=0.0.0.0", "API key is empty")],
)
def test_a_service_that_must_not_start_says_why(tmp_path, service, settings, reason):
    if service == "server" and visible_gpus():
        pytest.skip("this machine has a GPU")
    with started(service, tmp_path, settings) as (process, _):
        assert process.wait(300) == 1
    assert reason in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize(("target", "command"), [("server", "serve"), ("evaluate", "run")])
def test_the_install_step_works_on_a_bare_vllm(tmp_path, target, command):
    context, venv, uv = tmp_path / "context", tmp_path / "venv", tool("uv")
    context.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)

    def run(*args):
        return subprocess.check_output(args, cwd=context, text=True)

    python = f"--python={venv}/bin/python"
    run(uv, "venv", venv, "--python", sys.executable)
    run(uv, "pip", "install", python, "--constraints=requirements.lock", "vllm")
    before = set(run(uv, "pip", "freeze", python).splitlines())
    step = instructions(target)["RUN"][-1].replace("--system --no-cache", python)
    assert python in step
    run(uv, *shlex.split(step)[1:])
    after = set(run(uv, "pip", "freeze", python).splitlines())

    assert before < after
    assert any(line.startswith("mauve-text") for line in after) == (target == "evaluate")
    usage = subprocess.check_output([venv / "bin/conformative", command, "--help"], text=True)
    assert f"conformative {command}" in usage
    shutil.rmtree(venv)
