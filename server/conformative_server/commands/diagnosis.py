"""Whether this machine can serve a pair, and what to do if not. No weights are loaded."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Literal, NamedTuple

from conformative import UserError
from conformative_server import environment
from conformative_server.pair.checkpoint import Checkpoint
from conformative_server.pair.compatibility import check_pair, check_vllm_version
from conformative_server.pair.config import PairConfig
from conformative_server.pair.shape import Shape
from conformative_server.pair.sizing import GIB, WORKING_BYTES, choose, read_shape

MIN_CONTEXT = 1024
MIN_SHARED_BYTES = GIB  # Docker's default of 64 MiB is too little for several GPUs.


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    topic: str
    text: str


class Caution(UserError):
    """The server would start, but probably not as the user hopes."""


def diagnose(instruct: str, pair: PairConfig, revision: str | None = None) -> Iterator[Finding]:
    """Every check that can run: one is left out when what it builds on has failed."""
    yield (versions := _attempt("versions", check_versions))
    if versions.verdict == "FAIL":
        return
    yield (devices := _attempt("devices", check_devices))

    models: list[Shape] = []

    def read(checkpoint: Checkpoint) -> str:
        checkpoint.find()
        models.append(read_shape(checkpoint, pair))
        return check_weights(checkpoint, models[-1].weight_bytes())

    checkpoints = pair.checkpoints(instruct, revision)
    for checkpoint in checkpoints:
        yield _attempt(checkpoint.role, partial(read, checkpoint))
    if len(models) == len(checkpoints) and devices.verdict != "FAIL":
        yield _attempt("memory", partial(check_memory, models))
        yield _attempt("pair", partial(check_pair, instruct, pair, revision))


def check_versions() -> str:
    vllm = check_vllm_version()
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        plugins = metadata.distribution("conformative").entry_points
        ours = {plugin.name for plugin in plugins if plugin.group.startswith("vllm.")}
        if shut_out := ours - set(allowed.split(",")):
            raise UserError(f"VLLM_PLUGINS shuts out {','.join(sorted(shut_out))}. Add or unset.")
    others = (f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return f"Python {platform.python_version()}, vllm {vllm}, {', '.join(others)}"


def check_devices() -> str:
    cpu_was_asked_for = os.environ.get(environment.DEVICE_VARIABLE) == "cpu"
    device = environment.prepare()
    if device.startswith("the CPU") and not cpu_was_asked_for and shutil.which("nvidia-smi"):
        from torch.version import cuda

        raise Caution(
            f"{device}, though NVIDIA's driver is installed. Check CUDA_VISIBLE_DEVICES, and that "
            f"nvidia-smi shows CUDA {cuda} or later."
        )
    return device


def check_weights(checkpoint: Checkpoint, weight_bytes: int) -> str:
    if checkpoint.check_weights():
        return f"{checkpoint.name} is on disk"
    size = f"about {weight_bytes / GIB:.1f} GiB"
    if (folder := checkpoint.find()) and shutil.disk_usage(folder).free < weight_bytes:
        raise UserError(f"{checkpoint.name} needs {size} of disk. Point HF_HOME at a roomier one.")
    return f"{checkpoint.name} is reachable; the first start downloads {size}"


def check_memory(models: list[Shape]) -> str:
    import psutil
    from torch import cuda

    weight_bytes = sum(model.weight_bytes() for model in models)
    weights = f"the weights take {weight_bytes / GIB:.1f} GiB"
    remedy = "Stop other jobs, or use a smaller --base or --base-quantization."
    if os.environ.get(environment.DEVICE_VARIABLE) == "cpu" or not cuda.device_count():
        free = psutil.virtual_memory().available
        cache_bytes = sum(model.request_bytes(MIN_CONTEXT) for model in models)
        if free < weight_bytes + cache_bytes + WORKING_BYTES:
            raise UserError(f"{weights}, and only {free / GIB:.1f} GiB is free. {remedy}")
        return f"{weights} of {free / GIB:.1f} GiB free"

    count = cuda.device_count()
    free = min(cuda.mem_get_info(gpu)[0] for gpu in range(count))
    room = f"{count} x {free / GIB:.1f} GiB free"
    if (layout := choose(models, count, free, MIN_CONTEXT)) is None:
        raise UserError(f"{weights}, which leaves no room for requests in {room}. {remedy}")
    if count > 1 and shutil.disk_usage("/dev/shm").total < MIN_SHARED_BYTES:
        raise Caution("/dev/shm is too small for several GPUs. In Docker, add --shm-size=16g.")
    notes = [f"{weights} of {room}"]
    if flags := layout.flags(models):
        notes.append(f"serve with {' '.join(flags)}")
    if (tokens := layout.longest_context(models, free)) < min(m.max_context for m in models):
        notes.append(f"the context will be cut to about {round(tokens, -3):,} tokens to fit")
    return "; ".join(notes)


def _attempt(topic: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", topic, check())
    except Caution as caution:
        return Finding("warn", topic, str(caution))
    except UserError as error:
        return Finding("FAIL", topic, str(error))
    except Exception as error:  # A broken installation is just what a diagnosis is for.
        return Finding("FAIL", topic, f"{type(error).__name__}: {error}")
