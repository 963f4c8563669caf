"""What must be decided before vLLM is imported. Child processes inherit it."""

import os
import subprocess
import sys
from pathlib import Path

from conformative import UserError
from conformative_server.pair.compatibility import check_vllm_version

DEVICE_VARIABLE = "CONFORMATIVE_DEVICE"
COMPATIBILITY_VARIABLE = "VLLM_ENABLE_CUDA_COMPATIBILITY"
DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
PRINT_LIBRARY_PATH = "import os, vllm; print(os.environ.get('LD_LIBRARY_PATH', ''))"
PRINT_GPUS = """
from torch import cuda
for i in range(cuda.device_count()): print(cuda.get_device_name(i))
"""
# Read as torch loads.
CPU_RUNTIME = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for the KV cache
    # By default a thread spins for milliseconds on a partner that another program has displaced.
    "GOMP_SPINCOUNT": "3000",
}


def prepare() -> str:
    """Keep vLLM from calling out, choose the GPUs if there are any, and describe the choice."""
    version = check_vllm_version()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Without this vLLM probes a public address to learn its own. A cluster sets it on each node.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

    wanted = os.environ.get(DEVICE_VARIABLE) or "auto"
    if wanted not in ("auto", "cpu", "gpu"):
        raise UserError(f"{DEVICE_VARIABLE} must be auto, cpu or gpu, not {wanted!r}.")
    if wanted != "cpu" and (gpus := visible_gpus()):
        return f"{len(gpus)} GPU{'s' * (len(gpus) > 1)} ({', '.join(sorted(set(gpus)))})"
    if wanted == "gpu":
        raise UserError(
            f"No GPU is visible, and {DEVICE_VARIABLE}=gpu rules out the CPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and in a container the NVIDIA Container Toolkit."
        )
    if "cpu" in version:
        return "the CPU (vLLM's own CPU build)"
    os.environ[DEVICE_VARIABLE] = "cpu"
    os.environ.update(CPU_RUNTIME | dict(os.environ))
    return "the CPU" if wanted == "cpu" else "the CPU (no GPU is visible)"


def visible_gpus() -> list[str]:
    """The names of the GPUs that torch can use. Asked in a child, to leave CUDA untouched here."""
    if not any(Path(device).exists() for device in DRIVER_DEVICES):
        return []  # With no driver, importing torch only delays the start.
    env = dict(os.environ)
    if env.get(COMPATIBILITY_VARIABLE, "0") != "0":
        # Importing vLLM puts CUDA's compatibility libraries on the path. The linker reads that as
        # a process starts, so it takes a second one to see the GPUs as vLLM's engine will.
        env["LD_LIBRARY_PATH"] = _output_of(PRINT_LIBRARY_PATH, env)[-1]
    return _output_of(PRINT_GPUS, env)


def _output_of(script: str, env: dict[str, str]) -> list[str]:
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise UserError(
            f"torch cannot list the GPUs: {cause}\nIf the driver is older than torch's CUDA, a "
            f"data-centre GPU can use CUDA's compatibility libraries: {COMPATIBILITY_VARIABLE}=1."
        )
    return child.stdout.splitlines()
