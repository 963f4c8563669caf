import re
import tomllib

import pytest

from tests.deploy.files import ROOT, compose, container, instructions

EXAMPLE = (ROOT / ".env.example").read_text()


def test_up_starts_one_gpu_server_on_loopback():
    (server,) = compose(profile="none")["services"].values()
    command, env = container(server)
    assert command[:2] == ["conformative", "serve"]
    assert env["CONFORMATIVE_DEVICE"] == "gpu"
    assert "VLLM_API_KEY" not in env
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 1


def test_by_default_nothing_is_published_beyond_loopback():
    services = compose()["services"].values()
    assert {port["host_ip"] for s in services for port in s.get("ports", [])} == {"127.0.0.1"}


@pytest.mark.parametrize("service", ["server", "cpu"])
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("VLLM_API_KEY=abc", "abc"),
        ("BIND=0.0.0.0\nVLLM_API_KEY=abc", "abc"),
        ("BIND=0.0.0.0", ""),  # The server refuses an empty key.
        ("\ufeffBIND=0.0.0.0\r\nVLLM_API_KEY='a b#c'\r\n", "a b#c"),
    ],
)
def test_a_server_published_elsewhere_always_gets_a_key(service, settings, key):
    assert container(compose(settings)["services"][service])[1]["VLLM_API_KEY"] == key


def test_prometheus_and_the_evaluation_get_the_key_too():
    config = compose("VLLM_API_KEY=abc")
    assert config["configs"]["key"]["content"] == "abc"
    assert container(config["services"]["evaluate"])[1]["VLLM_API_KEY"] == "abc"


def test_the_evaluation_has_a_gpu_and_a_twin_that_needs_none():
    services = compose("EVALUATE_GPU=2")["services"]
    on_gpu, on_cpu = services["evaluate"], services["evaluate-cpu"]
    [device] = on_gpu.pop("deploy")["resources"]["reservations"]["devices"]
    assert (device["device_ids"], device["capabilities"]) == (["2"], ["gpu"])
    assert on_gpu | {"profiles": []} == on_cpu | {"profiles": []}


def test_the_server_can_be_told_to_use_cudas_compatibility_libraries():
    _, env = container(compose("VLLM_ENABLE_CUDA_COMPATIBILITY=1")["services"]["server"])
    assert env["VLLM_ENABLE_CUDA_COMPATIBILITY"] == "1"


def test_settings_reach_the_command():
    settings = "INSTRUCT=a\nBASE=b\nGPU_COUNT=3\nPARALLELISM=pipeline\n"
    server = compose(settings + r'''SERVE_FLAGS="--alias 'x={\"gamma\": 0}'"''')["services"][
        "server"
    ]
    flags = ["--base=b", "--allow-no-key", "--pipeline-parallel-size=3"]
    assert server["command"] == ["a", *flags, "--alias", 'x={"gamma": 0}']
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 3


def test_the_example_names_every_setting_and_changes_none():
    text = (ROOT / "compose.yaml").read_text()
    used = {*re.findall(r"\$\{(\w+)", text), "HF_TOKEN", "VLLM_ENABLE_CUDA_COMPATIBILITY"}
    assert set(re.findall(r"^#(\w+)=", EXAMPLE, re.MULTILINE)) == used
    assert compose(EXAMPLE) == compose()


def test_every_mounted_file_exists():
    mounts = [m for service in compose()["services"].values() for m in service["volumes"]]
    sources = [ROOT / mount["source"] for mount in mounts if mount["type"] == "bind"]
    assert sources and all(source.exists() for source in sources)


@pytest.mark.parametrize("target", ["server", "evaluate"])
def test_images_run_the_locked_vllm_and_not_as_root(target):
    locked = re.search(r"^vllm==(.*)", (ROOT / "requirements.lock").read_text(), re.MULTILINE)[1]
    image = instructions(target)
    assert image["FROM"][0].startswith(f"vllm/vllm-openai:v{locked} ")
    assert image["USER"][-1] == "2000:0"


def test_the_build_context_holds_every_package_and_no_secret():
    rules = [r for r in (ROOT / ".dockerignore").read_text().splitlines() if not r.startswith("#")]
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert {f"!{path.split('/')[0]}" for path in build["targets"]["wheel"]["packages"]} < {*rules}
    assert rules[0] == "*" and "!.env" not in rules
