"""The settings for the paper's pairs, the Kubernetes manifests and the Slurm scripts."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from dotenv import dotenv_values

from conformative_eval.study.loading import load_study
from conformative_server.pair.families import default_base
from conformative_server.pair.shape import Shape
from conformative_server.pair.sizing import GIB, Layout
from tests.deploy.files import ROOT, compose, instructions
from tests.server.commands.shapes import CONFIGS, write_config


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pairs_settings_are_the_papers_and_fit_its_cards(name, tmp_path):
    pair = load_study(f"paper-{name}", {}).pair
    settings = (ROOT / f"deploy/pairs/{name}.env").read_text()
    instruct, base, *flags = compose(settings)["services"]["server"]["command"]
    assert (instruct, base) == (pair.instruct, f"--base={default_base(instruct)}")

    context = int(dict(flag.partition("=")[::2] for flag in flags)["--max-model-len"])
    models = [Shape.read(write_config(tmp_path, name))] * 2
    assert Layout(1, 1, 1).requests(models, 80 * GIB, context) >= 8
    assert Layout(1, 2, 1).requests(models, 40 * GIB, context) >= 8
    assert Layout(1, 1, 3).requests(models, 40 * GIB, context) >= 8


def test_kubernetes_agrees_with_the_image():
    service, replicas, budget = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod, image = replicas["spec"]["template"], instructions("server")
    (server,) = pod["spec"]["containers"]
    labels = pod["metadata"]["labels"]
    assert service["spec"]["selector"] == budget["spec"]["selector"]["matchLabels"] == labels
    assert [str(port["containerPort"]) for port in server["ports"]] == image["EXPOSE"]
    assert ["{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])] == image["USER"]
    key = next(entry for entry in server["env"] if entry["name"] == "VLLM_API_KEY")
    assert "optional" not in key["valueFrom"]["secretKeyRef"]
    assert "--allow-no-key" not in server["args"] + json.loads(image["ENTRYPOINT"][-1])


def calls(tmp_path, program, *command):
    """Run a script, with a stand-in for `program` that reports its arguments and environment."""
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    (tmp_path / program).write_text(f"#!{sys.executable}\n{report}")
    (tmp_path / program).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_GPUS_ON_NODE": "3"}
    return list(map(json.loads, subprocess.check_output(command, cwd=ROOT, env=env).splitlines()))


def test_slurm_fetches_every_model_that_its_job_needs(tmp_path):
    ((args, env),) = calls(tmp_path, "conformative", "deploy/slurm/study.sbatch", "mistral", "a b")
    flags = dotenv_values(ROOT / "deploy/pairs/mistral.env")["SERVE_FLAGS"]
    assert args[2:4] == ["--data", "a b"]
    assert args[-1] == f"--serve=--data-parallel-size=3 {flags}"
    assert (env["HF_HUB_OFFLINE"], len(env["VLLM_API_KEY"])) == ("1", 64)

    study = load_study(args[1], {})
    fetched = [args[1] for args, _ in calls(tmp_path, "hf", "deploy/slurm/fetch.sh", "mistral")]
    assert fetched == [study.pair.instruct, study.pair.base, study.scoring.embedder]
