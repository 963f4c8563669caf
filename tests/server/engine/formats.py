"""Checkpoints in Mistral's own format, and quantised ones."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaTokenizer

from tests.server.tiny import write_model

# The smallest that quantised kernels take, with weights small enough to bear their rounding.
QUANTISABLE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
MISTRAL_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
MISTRAL_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    **{f"self_attn.{kind}_proj": f"attention.w{kind}" for kind in "qkvo"},
}


def mistral_tokenizer(folder):
    """Mistral 7B v0.3's, which mistral-common ships. Writes it to `folder` in Mistral's format."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    source = files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
    for name in "tokenizer.model", "tokenizer.model.v3":
        shutil.copy(source, Path(folder, name))
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def add_mistral_format(folder, weights):
    """Write a model's configuration and `weights` again, beside Transformers' files."""
    config = json.loads(Path(folder, "config.json").read_text())
    params = {ours: config[theirs] for ours, theirs in MISTRAL_SETTINGS.items()}
    head_size = config.get("head_dim") or params["dim"] // params["n_heads"]
    params |= {"head_dim": head_size, "norm_eps": 1e-5, "rope_theta": 1e6}
    Path(folder, "params.json").write_text(json.dumps(params))

    renamed = {}
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:  # Mistral rotates neighbours, not halves.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        for theirs, ours in MISTRAL_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = weight
    save_file(renamed, Path(folder, "consolidated.safetensors"))


def tiny_mistral(folder, seed):
    """A tiny random model in both formats, as Mistral publishes them."""
    settings = {"vocab_size": 32768, "rms_norm_eps": 1e-5, "sliding_window": None}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    write_model(folder, "mistral", mistral_tokenizer(folder), seed=seed, stop_id=2, **settings)
    weights = load_file(folder / "model.safetensors")
    add_mistral_format(folder, weights)
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def _declare(source, folder, quantization):
    """Copy a model, and add `quantization` to its configuration."""
    config = Path(shutil.copytree(source, folder), "config.json")
    settings = json.loads(config.read_text()) | {"quantization_config": quantization}
    config.write_text(json.dumps(settings))


def as_gptq(source, folder, ignored):
    """The tensors of a GPTQ copy, all zero. As is usual, only they show which layers it packs."""
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    _declare(source, folder, gptq)
    stored = load_file(Path(source, "model.safetensors"))
    for layer in {name[:-7] for name in stored if name.endswith("_proj.weight")} - set(ignored):
        outputs, inputs = stored.pop(f"{layer}.weight").shape
        stored[f"{layer}.qweight"] = torch.zeros(inputs // 8, outputs, dtype=torch.int32)
        stored[f"{layer}.qzeros"] = torch.zeros(inputs // 128, outputs // 8, dtype=torch.int32)
        stored[f"{layer}.scales"] = torch.zeros(inputs // 128, outputs, dtype=torch.float16)
        stored[f"{layer}.g_idx"] = torch.zeros(inputs, dtype=torch.int32)
    save_file(stored, folder / "model.safetensors")
    return str(folder)


def as_fp8(source, folder, ignored):
    """A copy of the model in `source` with FP8 layers, except those in `ignored`.

    The weights in `source` are rounded to the same values, so that an oracle can read them.
    """
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ignored}
    _declare(source, folder, fp8)
    rounded = load_file(Path(source, "model.safetensors"))
    stored = dict(rounded)
    names = [n for n in rounded if n.endswith("_proj.weight") and n[:-7] not in ignored]
    # One scale for all, or vLLM would round again as it fuses layers.
    scale = max(rounded[name].abs().max() for name in names) / torch.finfo(torch.float8_e4m3fn).max
    for name in names:
        stored[name] = (rounded[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scale.clone()
        rounded[name] = stored[name].float() * scale
    save_file(stored, folder / "model.safetensors")
    save_file({n: w.clone() for n, w in rounded.items()}, Path(source, "model.safetensors"))
    return str(folder)
