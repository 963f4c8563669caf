"""Runs vLLM's production model runner on a CPU, from the official (CUDA) wheel. See README.md."""

import os
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from conformative_server.environment import DEVICE_VARIABLE


def platform() -> str | None:
    """The platform class if it was asked for: a GPU deployment must never slide onto the CPU."""
    if os.environ.get(DEVICE_VARIABLE) != "cpu" or "cpu" in metadata.version("vllm"):
        return None
    # Triton interprets the kernels that we do not replace. vLLM keeps Triton on without a driver
    # only when it is told that no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    with suppress(OSError):  # Only the process that creates the cache starts to fill it.
        kernel_cache().mkdir(parents=True)
        subprocess.Popen([sys.executable, "-m", __name__])
    return "conformative_server.cpu.portable.PortableCpuPlatform"


def kernel_cache() -> Path:
    """A folder for this version of all our kernels: numba misses a change in what one calls."""
    key = sha256(f"{__file__} {sys.version} {metadata.version('numba')}".encode())
    key.update(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or "~/.cache/numba").expanduser()
    return root / f"conformative-{key.hexdigest()[:16]}"
