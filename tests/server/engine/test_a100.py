"""What vLLM's CUDA platform builds for a pair. See `a100.py`."""

from itertools import permutations

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from conformative_server.pair.config import PairConfig
from tests.server.commands.shapes import CONFIGS, RECENT, write_config
from tests.server.engine.a100 import build_all
from tests.server.engine.formats import (
    QUANTISABLE,
    add_mistral_format,
    as_fp8,
    as_gptq,
    mistral_tokenizer,
)
from tests.server.tiny import write_model

TRANSFORMERS = "TransformersForCausalLM"
# The class of each tower, and the published number of its parameters.
FAMILIES = {
    "gemma2": ("Gemma2ForCausalLM", 9_241_705_984),
    "llama3": (TRANSFORMERS, 8_030_261_248),
    "mistral": ("MistralForCausalLM", 7_248_023_552),
    "olmo": (TRANSFORMERS, 6_888_095_744),
    "olmo2": (TRANSFORMERS, 7_298_617_344),
}

SMALL = {"num_hidden_layers": 2, "dtype": "float16"}
KEPT = "model.layers.1.mlp.down_proj"  # Every checkpoint leaves this layer unquantised.
PROJECTIONS = [f"self_attn.{kind}_proj" for kind in "qkvo"]
PROJECTIONS += [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
FOUR_BITS = {"bits": 4, "group_size": 128}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
QUANTIZATIONS = {
    "gptq": FOUR_BITS
    | {
        "desc_act": False,
        "sym": True,
        "modules_in_block_to_quantize": [PROJECTIONS],
        "dynamic": {f"-:{KEPT}": {}, r"+:model\.layers\.0\.": {"bits": 8}},
    },
    "awq": FOUR_BITS | {"zero_point": True, "version": "gemm", "modules_to_not_convert": [KEPT]},
    "fp8": {"activation_scheme": "dynamic", "ignored_layers": [KEPT]},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", KEPT],
    },
}
# vLLM's own classes and its Transformers backend name a tower's layers differently.
ROUTES = "llama3", "mistral"
# The instruct's quantisation and the base's: each method in each tower, alone and with another.
QUANTISED_PAIRS = [
    ("gptq", "gptq"),
    ("awq", "fp8"),
    ("compressed-tensors", "awq"),
    ("fp8", None),
    (None, "compressed-tensors"),
]
WRITERS = {"gptq": as_gptq, "fp8": as_fp8}
# With this, vLLM fails unless the files hold every parameter.
READ = {"load_format": "auto", "model_loader_extra_config": {"enable_weights_track": True}}


def pair(instruct, base, **settings):
    return {"model": instruct, "hf_overrides": PairConfig(base=base, **settings).hf_overrides()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("a100"), {}
    # A real tokenizer would take longer to read than a model to build.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE({"\n": 0, "Ċ": 1}, [])))
    for name in FAMILIES:
        folder = write_config(root, name)
        if name == "mistral":
            add_mistral_format(folder, {"norm.weight": torch.ones(1, dtype=torch.bfloat16)})
        (mistral_tokenizer(folder) if name == "mistral" else tokenizer).save_pretrained(folder)
        cases[name] = pair(folder, folder)

    for name in RECENT:
        tokenizer.save_pretrained(folder := write_config(root, name))
        cases |= {
            name: pair(folder, folder),
            f"{name} alone": {"model": folder, "language_model_only": True},
        }

    for route in ROUTES:
        models = {None: write_config(root / "plain", route, **SMALL)} | {
            name: write_config(
                root / name, route, **SMALL, quantization_config={"quant_method": name} | rest
            )
            for name, rest in QUANTIZATIONS.items()
        }
        for name, folder in models.items():
            tokenizer.save_pretrained(folder)
            cases[f"{route} {name}"] = {"model": folder}
        for instruct, base in QUANTISED_PAIRS:
            cases[f"{route} {instruct} {base}"] = pair(models[instruct], models[base])

        family, tiny = CONFIGS[route]["model_type"], QUANTISABLE | {"vocab_size": 64}
        source = write_model(root / f"{route}-tiny", family, tokenizer, seed=0, stop_id=0, **tiny)
        files = {n: write(source, root / f"{route}-{n}", [KEPT]) for n, write in WRITERS.items()}
        for instruct, base in permutations(files):
            cases[f"{route} {instruct} {base} files"] = pair(files[instruct], files[base]) | READ
    cases["online"] = {"model": models[None], "quantization": "fp8"}
    cases["online base"] = pair(models[None], models[None], base_quantization="fp8")

    results = build_all(cases, root)

    def result(name):
        if "error" in results[name]:
            pytest.fail(results[name]["error"], pytrace=False)
        return results[name]

    return result


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_builds_at_its_real_shape(built, name):
    model, shape = built(name), CONFIGS[name]
    assert model["worker"] == "vllm.v1.worker.gpu_worker.Worker"
    assert model["graphs"] == "FULL_AND_PIECEWISE"
    assert model["context"] == shape["max_position_embeddings"]
    assert (model["tokenizer"] == "MistralTokenizer") == (name == "mistral")

    layers = {}
    for tower, prefix in {"instruct": "", "base": "base."}.items():
        assert (model[tower]["class"], model[tower]["size"]) == FAMILIES[name]
        for i in range(shape["num_hidden_layers"]):
            path = f"model.layers.{i}.self_attn.attn"
            layers[prefix + path] = [f"{tower}.{path}", prefix + path, "FLASH_ATTN"]
    assert model["attention"] == layers


@pytest.mark.parametrize("name", RECENT)
def test_each_tower_is_set_up_as_if_its_model_were_alone(built, name):
    model, alone = built(name), built(f"{name} alone")
    assert model["instruct"] == model["base"] == alone["alone"]
    assert model["set-up"] == alone["set-up"]
    assert model["attention"] == {
        prefix + name: [f"{tower}.{path}", prefix + own_name, backend]
        for name, (path, own_name, backend) in alone["attention"].items()
        for tower, prefix in {"instruct": "", "base": "base."}.items()
    }


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("instruct", "base"), QUANTISED_PAIRS)
def test_each_layer_is_quantised_as_if_its_model_were_alone(built, route, instruct, base):
    model = built(f"{route} {instruct} {base}")
    for tower, quantization in {"instruct": instruct, "base": base}.items():
        assert model[tower] == built(f"{route} {quantization}")["alone"]
        methods = model[tower]["methods"]
        assert methods[KEPT] == "UnquantizedLinearMethod"
        assert (methods[KEPT.replace("1", "0")] == methods[KEPT]) == (quantization is None)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("instruct", "base"), list(permutations(WRITERS)))
def test_quantised_files_fill_both_towers(built, route, instruct, base):
    model = built(f"{route} {instruct} {base} files")
    for tower, quantization in {"instruct": instruct, "base": base}.items():
        methods = model[tower]["methods"]
        assert methods[KEPT] == "UnquantizedLinearMethod"
        assert quantization in methods[KEPT.replace("1", "0")].lower()


def test_base_quantization_does_what_quantization_does(built):
    model = built("online base")
    assert model["instruct"] == built(f"{ROUTES[-1]} None")["alone"]
    assert model["base"] == built("online")["alone"] != model["instruct"]
