"""The base is found from a known name or from model cards, and is never guessed."""

import json
import os
from contextlib import suppress
from unittest.mock import Mock

import pytest
import yaml
from huggingface_hub import constants, hf_hub_download

from conformative import UserError
from conformative_server import offline
from conformative_server.commands import doctor, plan
from conformative_server.pair.families import default_base
from conformative_server.pair.shape import Shape

LLAMA = "meta-llama/Llama-3.1-8B"
PLAIN = {"config.json": b"{}", "tokenizer_config.json": b'{"eos_token": "</s>"}'}
CHAT = PLAIN | {"chat_template.jinja": b"{{ messages }}"}
FOUR_BITS = {"config.json": json.dumps({"quantization_config": {"bits": 4}}).encode()}


def card(parents, **fields):
    return {"README.md": f"---\n{yaml.dump({'base_model': parents} | fields)}---\nText".encode()}


@pytest.fixture(autouse=True)
def repositories(hub):
    hub["org/plain"] = PLAIN | {"README.md": b"No metadata."}
    hub["org/sft"] = CHAT | card("org/plain")
    hub["org/dpo"] = CHAT | card(["org/sft"])
    hub["org/adapter"] = card("org/plain", base_model_relation="adapter")
    hub["org/plain-4bit"] = PLAIN | FOUR_BITS | card("org/plain")
    hub["org/orphan"] = CHAT
    hub["org/old-orphan"] = PLAIN | {"tokenizer_config.json": b'{"chat_template": "x"}'}
    hub["org/gguf"] = {"model.gguf": b""}
    hub["org/loop"] = CHAT | card("org/pool")
    hub["org/pool"] = CHAT | card("org/loop")


@pytest.fixture(params=["hub", "folder"])
def model(request, hub, tmp_path):
    """Makes a tuned model from the files given, and returns its name."""

    def model(files):
        hub["me/tuned"] = CHAT | files
        for name, content in hub["me/tuned"].items():
            (tmp_path / name).write_bytes(content)
        return "me/tuned" if request.param == "hub" else str(tmp_path)

    return model


@pytest.mark.parametrize(
    ("instruct", "base"),
    [
        ("google/gemma-2-9b-it", "google/gemma-2-9b"),
        ("google/gemma-3-27b-it", "google/gemma-3-27b-pt"),
        ("google/gemma-3-270m-it", "google/gemma-3-270m"),
        ("google/gemma-4-E2B-it", "google/gemma-4-E2B"),
        ("ibm-granite/granite-4.0-h-tiny", "ibm-granite/granite-4.0-h-tiny-base"),
        (f"{LLAMA}-Instruct", LLAMA),
        ("mistralai/Mistral-7B-Instruct-v0.3", "mistralai/Mistral-7B-v0.3"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mistralai/Mixtral-8x7B-v0.1"),
        (
            "mistralai/Mistral-Small-3.2-24B-Instruct-2506",
            "mistralai/Mistral-Small-3.1-24B-Base-2503",
        ),
        ("allenai/OLMo-7B-0724-Instruct-hf", "allenai/OLMo-7B-0724-hf"),
        ("allenai/OLMo-2-1124-7B-DPO", "allenai/OLMo-2-1124-7B"),
        ("allenai/OLMoE-1B-7B-0125-Instruct", "allenai/OLMoE-1B-7B-0125"),
        ("allenai/Olmo-3-7B-Think-SFT", "allenai/Olmo-3-1025-7B"),
        ("allenai/Olmo-3.1-32B-Instruct", "allenai/Olmo-3-1125-32B"),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base"),
        ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B-Base"),
        ("Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-9B-Base"),
    ],
)
def test_a_known_family_names_its_base(instruct, base):
    assert default_base(instruct) == base
    with pytest.raises(UserError, match=r"not a tuned model.*--base"):
        default_base(base)


@pytest.mark.parametrize(
    ("files", "base"),
    [
        (card("org/dpo"), "org/plain"),
        (card("org/adapter"), "org/plain"),
        (card("org/plain-4bit"), "org/plain"),
        (card(["org/dpo", "org/sft", "org/plain"], base_model_relation="merge"), "org/plain"),
        (card("org/sft") | FOUR_BITS, "org/plain"),
        (card("org/plain", base_model_relation="finetune") | FOUR_BITS, "org/plain"),
        (card(f"{LLAMA}-Instruct"), LLAMA),
        (card(f"{LLAMA}-Instruct", base_model_relation="quantized"), LLAMA),
        (card("Qwen/Qwen2.5-7B"), "Qwen/Qwen2.5-7B"),  # though it has a chat template
    ],
)
def test_cards_lead_to_the_pretrained_model(model, files, base):
    assert default_base(model(files)) == base


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no card that names a base_model"),
        (card("org/orphan"), "org/orphan has no card .* may be an instruct model"),
        (card("org/old-orphan"), "org/old-orphan has no card .* may be an instruct model"),
        (card("org/gguf"), "no configuration and tokenizer"),
        (card(["org/sft", f"{LLAMA}-Instruct"]), f"different bases .{LLAMA}, org/plain."),
        (card(["org/sft", "org/loop"]), "from org/loop back to itself"),
        (card("org/gated"), "parent model org/gated: it is gated"),
        (card("org/deleted"), "parent model org/deleted: .* no such model"),
        (card("org/plain", base_model_relation="quantized"), "not a tuned model"),
        (card("org/plain-4bit") | FOUR_BITS, "not a tuned model"),
        (card({"name": "org/plain"}), "which is not on the Hub"),
        ({"README.md": b"---\nbase_model: [\n---\n"}, "valid YAML"),
    ],
)
def test_a_doubtful_base_is_refused_with_the_cause(model, files, cause):
    with pytest.raises(UserError, match=f"^No base model is known for .*{cause}.* Give --base"):
        default_base(model(files))


def test_only_a_local_card_may_name_a_folder(hub, tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    hub["me/tuned"] = CHAT | card(str(base))
    for folder, files in (base, PLAIN), (tuned, hub["me/tuned"]):
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
    assert default_base(str(tuned)) == str(base)
    with pytest.raises(UserError, match="not on the Hub"):
        default_base("me/tuned")


def test_offline_the_cards_come_from_the_cache(model, monkeypatch):
    name = model(card("org/dpo"))
    hf_hub_download("me/tuned", "config.json")
    hf_hub_download("me/tuned", "README.md")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"HF_HUB_OFFLINE is set.*hf download org/dpo"):
        default_base(name)

    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert default_base(name) == "org/plain"


def test_offline_a_card_that_was_never_fetched_is_named(monkeypatch):
    for file in CHAT:  # as vLLM downloads a model
        hf_hub_download("org/sft", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"hf download org/sft README\.md"):
        default_base("org/sft")


@pytest.mark.parametrize(
    "start", [offline.load, lambda name: doctor.main([name]), lambda name: plan.main([name])]
)
def test_every_way_in_says_which_base_and_why(start, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    # Transformers would keep the address of this Hub after it has closed.
    monkeypatch.setattr(Shape, "read", Mock(side_effect=UserError))
    with suppress(UserError):  # These models have no weights.
        start("org/dpo")
    assert (
        "The base is org/plain: the card of org/dpo names org/sft; the card of org/sft names "
        "org/plain; org/plain names no parent and has no chat template.\n"
    ) in capsys.readouterr().err
