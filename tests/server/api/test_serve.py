"""The command's flags and start-up checks, and vLLM's own commands with a pair."""

import argparse
import errno
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest

from benchmarks.harness import SERVE, Server, free_port
from conformative import UserError
from conformative_server.commands import serve, spelling
from conformative_server.pair.compatibility import check_pair
from conformative_server.pair.config import PairConfig
from tests.server.api.pair import ROUTES, STORY

VLLM = str(Path(sys.executable).with_name("vllm"))
VLLM_ENV = {"CONFORMATIVE_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


@pytest.fixture
def configure(monkeypatch):
    def configure(*argv, **env):
        kept = {k: v for k, v in os.environ.items() if k != "VLLM_API_KEY"}
        monkeypatch.setattr(os, "environ", kept | VLLM_ENV | env)
        args = serve.parse(list(argv))
        return args, serve.configure(args)

    return configure


def test_the_defaults_are_the_small_pair_on_loopback(configure):
    args, pair = configure()
    assert (args.model, pair.base) == (f"{pair.base}-Instruct", "HuggingFaceTB/SmolLM2-135M")
    assert (args.host, args.port) == ("127.0.0.1", 8000)


def test_our_flags_join_vllms_and_the_users_overrides(configure, tmp_path):
    (tmp_path / "serve.yaml").write_text("min-gamma: 0.2\nexpose-base: true\n")
    args, _ = configure(
        *["--base", "b", "tuned", "--gamma=0.4", "-tp", "2", "--base-revision", "v1"],
        *["--defaults", '{"truncate": false}', "--alias", 'wild={"gamma": 0.2}'],
        *["--hf-overrides", '{"rope_theta": 5}', "--config", str(tmp_path / "serve.yaml")],
    )
    assert (args.model, args.tensor_parallel_size) == ("tuned", 2)
    assert args.hf_overrides["rope_theta"] == 5
    assert args.hf_overrides["conformative"] == {
        "base": "b",
        "base_revision": "v1",
        "defaults": {"gamma": 0.4, "truncate": False},
        "min_gamma": 0.2,
        "expose_base": True,
        "aliases": {"wild": {"gamma": 0.2}},
    }


@pytest.mark.parametrize(
    ("argv", "env", "message"),
    [
        (["."], {}, "--base"),
        (["./mistyped"], {}, "no such folder"),
        (["--gamma", "2"], {}, "gamma"),
        (["--min-gamma", "0.7"], {}, "no less than 0.7"),
        (["--alias", 'a={"gama": 0.3}'], {}, "no option gama"),
        (["--served-model-name", "a", "--alias", "a={}"], {}, "already a model's name"),
        (["--host", "0.0.0.0"], {}, "--allow-no-key"),
        (["--host", ""], {}, "--allow-no-key"),
        (["--api-key", ""], {}, "key is empty"),
        ([], {"VLLM_API_KEY": ""}, "key is empty"),
        ([], {"CONFORMATIVE_MAX_BODY_MB": "lots"}, "whole number"),
        (["--grpc"], {}, "gRPC"),
    ],
)
def test_bad_settings_are_refused_before_anything_loads(configure, argv, env, message):
    with pytest.raises(UserError, match=message):
        configure(*argv, **env)


@pytest.mark.parametrize(("argv", "env"), [(["--allow-no-key"], {}), ([], {"VLLM_API_KEY": "k"})])
def test_a_key_or_the_flag_allows_other_interfaces(configure, argv, env):
    assert configure("--host", "0.0.0.0", *argv, **env)[0].host == "0.0.0.0"


def test_a_mistyped_flag_is_refused_without_importing_vllm(configure, tmp_path):
    configure(VLLM_CACHE_ROOT=str(tmp_path))
    command = [sys.executable, "-X", "importtime", *SERVE[1:], "--max-modle-len=9"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 2
    assert done.stderr.endswith("no flag --max-modle-len. Did you mean --max-model-len?\n")
    assert not re.search(r"\| +(vllm|torch)$", done.stderr, re.MULTILINE)

    ours = argparse.ArgumentParser()
    with pytest.raises(SystemExit):
        spelling.check(ours, ["--from-a-plugin"])
    os.environ["VLLM_PLUGINS"] = "another"
    spelling.check(ours, ["--from-a-plugin"])


def test_every_spelling_that_vllm_takes_passes_the_quick_check(configure, tmp_path):
    argv = ["--max_model_len", "64", "--tensor-parallel=2", "--hf-overrides.rope_theta", "5", "-O1"]
    argv += ["--no-enable-prefix-caching", "--chat-template", "--- {{ messages }}", "--seed", "-1"]
    args, _ = configure(*argv, VLLM_CACHE_ROOT=str(tmp_path))
    assert (args.max_model_len, args.tensor_parallel_size) == (64, 2)
    spelling.check(argparse.ArgumentParser(), argv)

    (file,) = tmp_path.rglob("flags-*")
    os.truncate(file, 100)
    spelling.check(argparse.ArgumentParser(), argv)


@pytest.fixture
def refusal(monkeypatch):
    """The message with which the command gives up before it has started anything."""
    monkeypatch.setattr(os, "environ", os.environ | VLLM_ENV)
    monkeypatch.setattr(serve, "run", lambda args: pytest.fail("vLLM was started."))

    def refusal(*argv):
        with pytest.raises(UserError) as caught:
            serve.main(["--port=0", *map(str, argv)])
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("flag", ["--port=99999", "--port=-1", "--data-parallel-rpc-port=65536"])
def test_a_port_out_of_range_is_named(refusal, flag):
    assert refusal(flag) == "{} must be 0 to 65535, not {}.".format(*flag.split("="))


def test_a_port_in_use_is_named_unless_it_is_not_needed(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal("--port", port).startswith(f"Port {port} is in use")
        for flag in "--headless", "--uds=socket":
            assert "no such folder" in refusal("--port", port, flag, "--base=./absent")


def test_any_other_failure_to_bind_names_the_address(refusal, monkeypatch):
    denied = PermissionError(errno.EACCES, "Permission denied")
    monkeypatch.setattr(socket.socket, "bind", Mock(side_effect=denied))
    assert refusal("--port=80") == "Cannot listen on --host 127.0.0.1 --port 80: Permission denied."


def test_weights_cut_short_are_named(refusal, tiny_folders, tmp_path):
    instruct, base = tiny_folders
    weights = shutil.copytree(base, tmp_path / "short") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    cause = f"model {weights.parent}: model.safetensors is cut short"
    assert f"base {cause}" in refusal(instruct, "--base", weights.parent)
    assert f"instruct {cause}" in refusal(weights.parent, "--base", base)


def start(instruct, base, *flags):
    command = [*SERVE, instruct, "--base", base, "--port", str(free_port()), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def failed_start(instruct, base):
    """The message with which the command gives up."""
    done = start(instruct, base)
    assert done.returncode == 1
    assert "Traceback" not in done.stdout + done.stderr
    assert "EngineCore" not in done.stdout
    return done.stderr.rpartition("conformative serve: ")[2]


@pytest.mark.extended
def test_a_context_beyond_memory_is_refused_with_the_length_that_fits(tiny_folders):
    scarce = "--kv-cache-memory-bytes=200000"  # too little for 512 tokens
    done = start(*tiny_folders, scarce, "--max-model-len=512")
    verdict = done.stderr.splitlines()[-1]
    assert (done.returncode, verdict[:44]) == (1, "conformative serve: The engine did not start")
    assert "KV cache is needed" in verdict
    assert verdict.endswith("lower --max-model-len.")
    limit = int(re.findall(r"estimated maximum model length is (\d+)", verdict)[0])

    with Server(tiny_folders[0], "--base", tiny_folders[1], scarce) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == limit
        for length, status in (limit - 1, 200), (limit, 400):
            body = {"prompt": [100] * length, "max_tokens": 1}
            assert server.http.post("/v1/completions", json=body).status_code == status


@pytest.mark.extended
def test_a_kv_cache_beyond_the_machines_memory_is_named(tiny_folders):
    verdict = start(*tiny_folders, f"--kv-cache-memory-bytes={1 << 50}").stderr.splitlines()[-1]
    assert "--kv-cache-memory-bytes asks for 1048576.0 GiB, but the weights leave only" in verdict


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_the_pair_check_names_a_base_with_a_damaged_file(tiny_folders, tmp_path, name):
    base = shutil.copytree(tiny_folders[1], tmp_path / "damaged")
    os.truncate(base / name, 100)
    with pytest.raises(UserError, match=r"^Cannot load the base model \S*damaged: .+$"):
        check_pair(tiny_folders[0], PairConfig(base=str(base)))


def test_the_pair_check_names_a_missing_base(tiny_folders, tmp_path):
    with pytest.raises(UserError, match=r"Cannot load the base model .*absent"):
        check_pair(tiny_folders[0], PairConfig(base=str(tmp_path / "absent")))


@pytest.mark.extended
def test_a_missing_base_stops_the_start_with_one_message(tiny_folders, tmp_path):
    message = failed_start(tiny_folders[0], str(tmp_path / "absent"))
    assert message.startswith(f"Cannot load the base model {tmp_path / 'absent'}")


@pytest.mark.extended
def test_a_base_with_another_vocabulary_stops_the_start(tiny_folders, tmp_path):
    shutil.copytree(tiny_folders[1], tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "has another vocabulary" in failed_start(tiny_folders[0], str(tmp_path))


@pytest.mark.extended
def test_min_gamma_bounds_every_route(tiny_folders):
    instruct, base = tiny_folders
    beyond = [{"gamma": 0.39}, {"vllm_xargs": {"gamma": 0}}, {"spread": 0.1}]
    with Server(instruct, "--base", base, "--served-model-name=pair", "--min-gamma=0.4") as server:
        for path, body in ROUTES.items():
            assert server.http.post(path, json=body | {"gamma": 0.4}).is_success, path
            for fields in beyond:
                reply = server.http.post(path, json=body | fields)
                assert reply.status_code == 400, (path, fields)
                assert "server" in reply.json()["error"]["message"]
            assert server.http.post(path, json=body | {"model": "pair:diverse"}).status_code == 404


def vllm_serve(instruct, *flags, env=FORK):
    flags = instruct, "--host=127.0.0.1", "--served-model-name=tiny", *flags
    return Server(*flags, key="k", command=(VLLM, "serve"), env=VLLM_ENV | env)


def overrides(base):
    return f"--hf-overrides={json.dumps(PairConfig(base=base).hf_overrides())}"


@pytest.mark.parametrize(
    ("flags", "env"),
    [([], FORK), pytest.param(["--api-server-count=2"], {}, marks=pytest.mark.extended)],
)
def test_plain_vllm_serve_gets_the_layer(tiny_folders, flags, env):
    instruct, base = tiny_folders
    with vllm_serve(instruct, overrides(base), *flags, env=env) as server:
        body = {"prompt": "Once", "max_tokens": 2, "gamma": 0.2}
        assert server.http.post("/v1/completions", json=body).json()["conformative"]["gamma"] == 0.2
        assert server.metric("conformative_requests_total", gamma="0.2") == 1
        assert httpx.post(f"{server.url}/invocations", json=body).status_code == 401


@pytest.mark.extended
def test_another_model_gets_none_of_it(tiny_folders):
    with vllm_serve(tiny_folders[0]) as server:
        [card] = server.http.get("/v1/models").json()["data"]
        reply = server.http.post("/v1/completions", json={"prompt": "Once", "gamma": "anything"})
        assert reply.is_success, server.log
        assert "conformative" not in card | reply.json()
        assert server.http.get("/playground/").status_code == 404


@pytest.mark.extended
def test_run_batch(tiny_folders, tmp_path):
    instruct, base = tiny_folders
    body = {"model": "tiny", "messages": STORY, "max_tokens": 8, "seed": 1}
    cases = {
        "top-level": {"gamma": 0.2},
        "nested": {"vllm_xargs": {"gamma": 0.2}},
        "one": {"gamma": 1, "truncate": False},
        "named": {"model": "tiny:instruct"},
        "bad": {"gamma": True},
    }
    line = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [line | {"custom_id": name, "body": body | fields} for name, fields in cases.items()]
    requests, replies = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("\n".join(map(json.dumps, lines)))
    command = [VLLM, "run-batch", "-i", requests, "-o", replies, "--model", instruct]
    command += ["--served-model-name=tiny", overrides(base)]
    subprocess.run(command, env=os.environ | VLLM_ENV | FORK, check=True)

    *good, bad = map(json.loads, replies.read_text().splitlines())
    bodies = [reply["response"]["body"] for reply in good]
    assert [body["conformative"]["gamma"] for body in bodies] == [0.2, 0.2, 1, 1]
    top_level, nested, one, named = (body["choices"][0]["message"]["content"] for body in bodies)
    assert top_level == nested != one == named
    assert (bad["response"]["status_code"], bad["error"]["error"]["param"]) == (400, "gamma")


@pytest.mark.extended
def test_offline_the_card_is_the_same(server):
    with Server("--max-model-len=64", env={"HF_HUB_OFFLINE": "1"}) as offline:
        cards = [s.http.get("/v1/models").json()["data"][0] for s in (server, offline)]
    assert len({json.dumps([card["root"], card["conformative"]]) for card in cards}) == 1
