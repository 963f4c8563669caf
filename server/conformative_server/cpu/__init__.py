"""Runs vLLM's production model runner on a CPU, from the official (CUDA) wheel.

The rest of the product does not know about this package. vLLM finds it through an entry point.
"""

import os
from importlib import metadata

from conformative_server.environment import DEVICE_VARIABLE


def platform() -> str | None:
    """The platform class if it was asked for: a GPU deployment must never slide onto the CPU."""
    if os.environ.get(DEVICE_VARIABLE) != "cpu" or "cpu" in metadata.version("vllm"):
        return None
    # Triton interprets the kernels that we do not replace. vLLM keeps Triton on without a driver
    # only when it is told that no device is visible.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "conformative_server.cpu.portable.PortableCpuPlatform"
