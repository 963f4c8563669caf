"""Builds models as vLLM does on an A100, with a stand-in for the driver, on the meta device.

vLLM picks its platform once in a process, so `build_all` runs this file in a child.
"""

import gc
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

NVML = {
    "nvmlInit": None,
    "nvmlShutdown": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": 0,
    "nvmlDeviceGetName": "NVIDIA A100-SXM4-80GB",
    "nvmlDeviceGetCudaComputeCapability": (8, 0),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=80 << 30),
    "nvmlSystemGetConfComputeState": SimpleNamespace(ccFeature=0),
}


def build_all(cases, folder):
    """For each case, which holds the arguments of `vllm.LLM`, what `build` says of it."""
    # vLLM's extensions must find a library of this name, though nothing will call it.
    (folder / "libcuda.so.1").symlink_to(Path(torch.__file__).with_name("lib") / "libc10.so")
    (folder / "cases.json").write_text(json.dumps(cases))
    for_cpu = "CONFORMATIVE_DEVICE", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"
    env = {name: value for name, value in os.environ.items() if name not in for_cpu}
    env["LD_LIBRARY_PATH"] = os.pathsep.join([str(folder), env.get("LD_LIBRARY_PATH", "")])
    subprocess.run([sys.executable, "-P", __file__, folder], env=env, check=True)
    return json.loads((folder / "built.json").read_text())


def stand_in():
    sys.setdlopenflags(os.RTLD_LAZY)  # The driver's functions are looked up only if called.
    from vllm.third_party import pynvml

    for name, answer in NVML.items():
        setattr(pynvml, name, lambda *_, answer=answer: answer)

    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.models import registry

    torch.cuda.Stream = torch.cuda.Event = lambda *_, **__: None  # Some layers make their own.
    torch.cuda.current_device = lambda: "meta"
    registry._run_in_subprocess = lambda inspect: inspect()  # A child would have no stand-in.
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{sys.argv[1]}/group", 0, "gloo")
        initialize_model_parallel()


def build(arguments):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(**{"load_format": "dummy"} | arguments).create_engine_config()
    config.device_config.device = torch.device("meta")
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        model = initialize_model(config)
    if config.load_config.load_format != "dummy":  # Names and shapes are checked; nothing is kept.
        with set_current_vllm_config(config):
            get_model_loader(config.load_config).load_weights(model, config.model_config)
    is_pair = "hf_overrides" in arguments
    towers = {"instruct": model.instruct, "base": model.base} if is_pair else {"alone": model}
    paths = {module: path for path, module in model.named_modules()}
    return {
        "worker": config.parallel_config.worker_cls,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "context": config.model_config.max_model_len,
        "tokenizer": type(cached_tokenizer_from_config(config.model_config)).__name__,
        "set-up": [
            config.compilation_config.cudagraph_mode.name,
            config.model_config.is_hybrid,
            config.model_config.is_moe,
            config.model_config.is_mm_prefix_lm,
            config.cache_config.mamba_ssm_cache_dtype,
            config.cache_config.mamba_block_size,
            config.cache_config.enable_prefix_caching,
            str(config.attention_config),
        ],
        "attention": {
            name: [paths[layer], *identify(layer)]
            for name, layer in config.compilation_config.static_forward_context.items()
        },
        **{name: describe(tower) for name, tower in towers.items()},
    }


def identify(layer):
    """The name that it finds itself by, and its backend. Experts have none."""
    backend = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else None
    return getattr(layer, "layer_name", None) or layer.prefix, backend


def describe(tower):
    def method(layer):
        scheme = getattr(layer, "scheme", None)  # compressed-tensors has one method for them all
        return type(scheme or layer.quant_method).__name__

    return {
        "class": type(tower).__name__,
        "size": sum(weight.numel() for weight in tower.parameters()),
        "weights": {name: [str(w.dtype), *w.shape] for name, w in tower.named_parameters()},
        "methods": {
            name: method(layer)
            for name, layer in tower.named_modules()
            if getattr(layer, "quant_method", None)
        },
    }


if __name__ == "__main__":
    gc.disable()  # Nothing here holds real weights.
    folder, built = Path(sys.argv[1]), {}
    stand_in()
    for name, arguments in json.loads((folder / "cases.json").read_text()).items():
        try:
            built[name] = build(arguments)
        except Exception:  # It fails its own test alone.
            built[name] = {"error": traceback.format_exc()}
    (folder / "built.json").write_text(json.dumps(built))
