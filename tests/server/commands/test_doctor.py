import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download

from conformative import UserError
from conformative_server.commands import diagnosis
from conformative_server.commands.doctor import main
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.shape import Shape
from conformative_server.pair.sizing import GIB
from tests.server.commands.shapes import write_config
from tests.server.tiny import BASE, INSTRUCT, tiny_pair


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"CONFORMATIVE_DEVICE": "cpu"})


@pytest.fixture
def llama(tmp_path):
    return Shape.read(write_config(tmp_path, "llama3"))


def verdicts(output):
    return {line.split()[1]: line.split()[0] for line in output.splitlines() if line[0] != " "}


def doctor(instruct, base):
    command = [sys.executable, "-m", "conformative", "doctor", instruct, "--base", base]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ)


def test_a_sound_pair_passes_every_check(small_pair):
    result = doctor(*small_pair)
    topics = ["versions", "devices", "instruct", "base", "memory", "pair"]
    assert verdicts(result.stdout) == dict.fromkeys(topics, "ok"), result.stdout + result.stderr
    assert result.returncode == 0


@pytest.mark.extended
@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_folders_card_leads_to_a_base_on_the_hub(small_pair, tmp_path, offline):
    snapshot_download(BASE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    folder = shutil.copytree(small_pair[0], tmp_path / "mine")
    (folder / "README.md").write_text(f"---\nbase_model: {INSTRUCT}\n---\n")
    os.environ["HF_HUB_OFFLINE"] = offline
    result = doctor(folder, base="")
    assert f"The base is {BASE}: the card of {folder} names {INSTRUCT};" in result.stderr
    assert f"{BASE} is on disk" in result.stdout
    assert result.returncode == 0, result.stdout


@pytest.mark.extended
def test_a_pair_that_the_engine_would_refuse_fails(tmp_path):
    result = doctor(*tiny_pair(tmp_path, base={"family": "mixtral"}))
    assert (verdicts(result.stdout)["pair"], result.returncode) == ("FAIL", 1)
    assert "has experts" in result.stdout


def test_every_independent_fault_is_reported_at_once(llama, tmp_path, capsys):
    os.environ["CONFORMATIVE_DEVICE"] = "tpu"
    assert main([llama.name, "--base", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    failed = dict.fromkeys(["devices", "instruct", "base"], "FAIL")
    assert verdicts(output) == {"versions": "ok", **failed}
    assert "auto, cpu or gpu" in output
    assert "its weights are missing" in output
    assert "HF_TOKEN" in output


def test_a_plugin_filter_that_drops_ours_is_named():
    os.environ["VLLM_PLUGINS"] = "conformative_cpu,other"
    with pytest.raises(UserError, match="shuts out conformative"):
        diagnosis.check_versions()


def test_a_driver_whose_gpus_torch_cannot_use_is_a_warning(monkeypatch):
    os.environ["CONFORMATIVE_DEVICE"] = "auto"
    monkeypatch.setattr("conformative_server.environment.visible_gpus", list)
    monkeypatch.setattr("shutil.which", lambda program: program)
    with pytest.raises(diagnosis.Caution, match="CUDA_VISIBLE_DEVICES"):
        diagnosis.check_devices()


def test_weights_still_to_fetch_need_disk(monkeypatch):
    monkeypatch.setattr(Checkpoint, "check_weights", lambda self: False)
    checkpoint = Checkpoint("instruct", INSTRUCT)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=20 * GIB))
    assert "downloads about 15.0 GiB" in diagnosis.check_weights(checkpoint, 15 * GIB)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10 * GIB))
    with pytest.raises(UserError, match="HF_HOME"):
        diagnosis.check_weights(checkpoint, 15 * GIB)


def test_too_little_memory_is_a_failure(llama, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=24 * GIB))
    with pytest.raises(UserError, match=r"29\.9 GiB, and only 24\.0"):
        diagnosis.check_memory([llama] * 2)


def test_gpus_get_the_flags_that_make_the_pair_fit(llama, monkeypatch):
    def check(count, shared_bytes):
        monkeypatch.setattr("torch.cuda.device_count", lambda: count)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=shared_bytes))
        return diagnosis.check_memory([llama] * 2)

    os.environ["CONFORMATIVE_DEVICE"] = "gpu"
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: (24 * GIB, 24 * GIB))
    _, flags, context = check(2, GIB).split("; ")
    assert flags == "serve with --tensor-parallel-size 2"
    assert context == "the context will be cut to about 35,000 tokens to fit"
    with pytest.raises(UserError, match="no room"):
        check(1, GIB)
    with pytest.raises(diagnosis.Caution, match="--shm-size"):
        check(2, 64 << 20)
