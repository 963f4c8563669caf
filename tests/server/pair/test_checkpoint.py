"""A missing or damaged model gets one message before vLLM starts, and a sound one gets none."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save

from conformative import UserError
from conformative_server.offline import load
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.compatibility import check_checkpoints
from conformative_server.pair.config import PairConfig

WEIGHTS = save({"w": torch.ones(64)})
NESTED = "shards/a.safetensors"


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


WHOLE = {"model.safetensors": WEIGHTS}
SHARDED = {"model.safetensors.index.json": index("a.safetensors", "b.safetensors")}
MISTRAL = {"consolidated.safetensors": WEIGHTS, "params.json": b"{}"}
REPOSITORIES = {"org/whole": WHOLE, "org/bare": {}}


@pytest.fixture(autouse=True)
def repositories(hub):
    hub.update({name: {"config.json": b"{}"} | files for name, files in REPOSITORIES.items()})


def write(folder, files):
    for name, content in ({"config.json": b"{}"} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def download(name, **settings):
    files = "config.json", *REPOSITORIES[name]
    return [hf_hub_download(name, file, **settings) for file in files][-1]


def refusal(role, name, **settings):
    """What `load` says of a pair that has `name` in this role and a sound model in the other."""
    with pytest.raises(UserError) as caught:
        load(**{"instruct": "org/whole", "base": "org/whole", role: name}, **settings)
    place, _, cause = str(caught.value).partition(": ")
    assert place == f"Cannot load the {role} model {name}"
    assert "\n" not in cause
    return cause


@pytest.mark.parametrize("role", ["instruct", "base"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "its weights are missing (no "),
        ({"training_args.bin": b"PK"}, "its weights are missing (no "),
        ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors is cut short"),
        ({"model.safetensors": b""}, "model.safetensors is cut short"),
        ({"model.safetensors": b"version https://git-lfs"}, "model.safetensors is cut short"),
        (SHARDED | {"a.safetensors": WEIGHTS}, "its weights are missing (b.safetensors)"),
        (WHOLE | {"model.safetensors.index.json": b'{"wei'}, "index.json is cut short"),
        (WHOLE | {"consolidated.safetensors": WEIGHTS[:9]}, "consolidated.safetensors is cut"),
        ({"pytorch_model.bin": b"PK\3\4"}, "pytorch_model.bin is cut short"),
    ],
)
def test_missing_or_damaged_weights_are_named(tmp_path, role, files, cause):
    assert cause in refusal(role, write(tmp_path / "model", files))


@pytest.mark.parametrize("role", ["instruct", "base"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./absent", "there is no such folder. Check its spelling"),
        ("org/hwole", "no such model on the Hugging Face Hub. Check its spelling"),
        ("org/gated", "it is gated"),
        ("org/bare", "The Hugging Face Hub has none either"),
    ],
)
def test_a_name_that_leads_to_no_weights_is_explained(role, name, cause):
    assert cause in refusal(role, name)


def test_a_mistyped_name_is_not_taken_for_an_unknown_family():
    with pytest.raises(UserError, match="no such model"):
        load("org/hwole")
    with pytest.raises(UserError, match="No base model is known"):
        load("org/whole")


def test_a_mistyped_revision_is_named():
    assert refusal("instruct", "org/whole", revision="v9") == "it has no revision v9."
    assert refusal("base", "org/whole", base_revision="v9") == "it has no revision v9."


@pytest.mark.parametrize(
    ("files", "load_format"),
    [
        (SHARDED | {"a.safetensors": WEIGHTS, "b.safetensors": WEIGHTS}, "auto"),
        ({"model.safetensors.index.json": index(NESTED), NESTED: WEIGHTS}, "safetensors"),
        (SHARDED | MISTRAL, "auto"),  # as vLLM downloads a repository with both formats
        (SHARDED | MISTRAL, "mistral"),
        (WHOLE | {"consolidated.safetensors.index.json": index("c.safetensors")}, "auto"),
        (WHOLE | {"pytorch_model.bin": b"never read"}, "hf"),
    ],
)
def test_sound_weights_are_found(tmp_path, files, load_format):
    assert Checkpoint("base", write(tmp_path, files)).check_weights(load_format)


@pytest.mark.parametrize("as_zip", [True, False])
def test_both_of_torchs_formats_are_found(tmp_path, as_zip):
    torch.save({}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)
    assert Checkpoint("base", str(tmp_path)).check_weights()


@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"data_parallel_size_local": 0}])
def test_a_process_that_reads_no_weights_needs_none(tmp_path, settings):
    bare = write(tmp_path, {})
    check_checkpoints(bare, PairConfig(base=bare), settings)
    with pytest.raises(UserError, match="missing"):
        check_checkpoints(bare, PairConfig(base=bare), {})


def test_weights_on_the_hub_are_left_for_vllm_to_download(tmp_path):
    assert not Checkpoint("base", "org/whole").check_weights()
    assert not list(tmp_path.rglob("*.safetensors"))
    assert not Checkpoint("base", "s3://bucket/model").check_weights()


def test_offline_only_what_is_in_the_cache_will_do(monkeypatch):
    checkpoint, file = Checkpoint("base", "org/whole"), download("org/whole")
    download("org/bare")
    assert checkpoint.source() == "org/whole"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checkpoint.check_weights()
    assert f"{checkpoint.source()}/model.safetensors" == file
    for name in "org/bare", "org/other":
        assert refusal("base", name).endswith(f"hf download {name}")


@pytest.mark.parametrize("offline", [False, True])
def test_the_download_folder_is_where_weights_are_looked_for(monkeypatch, tmp_path, offline):
    checkpoint, folder = Checkpoint("base", "org/whole"), str(tmp_path / "downloads")
    download("org/whole", cache_dir=folder)
    assert not checkpoint.check_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert checkpoint.check_weights(download_dir=folder)
    assert checkpoint.source() == "org/whole"


def test_the_remedy_for_a_damaged_download_works():
    Path(download("org/whole")).write_bytes(WEIGHTS[:-1])
    cause = refusal("instruct", "org/whole")
    Path(cause.partition("Delete ")[2].removesuffix(" and fetch it again.")).unlink()
    download("org/whole")
    assert Checkpoint("instruct", "org/whole").check_weights()
