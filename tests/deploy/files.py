"""Reads the deployment files as Docker would, with the real docker-compose."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = os.pathsep.join([str(ROOT / ".tools/compose/bin"), str(ROOT / ".tools/bin")])


def tool(name):
    path = shutil.which(name, path=TOOLS) or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed")


def compose(settings="", profile="*"):
    """The resolved configuration, given the text of a .env file."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(settings.encode())
        options = [f"--env-file={file.name}", f"--profile={profile}"]
        command = [tool("docker-compose"), *options, "config", "--format=json"]
        result = subprocess.run(command, cwd=ROOT, env={}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def instructions(target):
    """Each instruction's arguments in a stage of the Dockerfile, after those of the first stage."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, _, name = rest.partition(" AS ")
            stage = stages[name] = {k: [*v] for k, v in stages.get(parent, {}).items()}
        if word.isupper():
            stage.setdefault(word, []).append(rest)
    return stages[target]


def container(service):
    """The command line and the environment that a service's container gets."""
    image = instructions(service["build"]["target"])
    entrypoint = service.get("entrypoint") or json.loads(image["ENTRYPOINT"][-1])
    env = dict(pair.split("=") for line in image["ENV"] for pair in line.split())
    env |= {name: value for name, value in service["environment"].items() if value is not None}
    return entrypoint + service["command"], env
