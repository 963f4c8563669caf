import shutil

import pytest
from psutil import _psutil_linux

from conformative import UserError
from conformative_server import environment


def test_the_probe_loads_cudas_compatibility_libraries_when_vllm_would(tmp_path, monkeypatch):
    """Any shared library will do for the newer driver: the real linker must find it."""
    shutil.copy(_psutil_linux.__file__, tmp_path / "libnewdriver.so")
    probe = "import ctypes; ctypes.CDLL('libnewdriver.so'); print('A100')"
    monkeypatch.setattr(environment, "PRINT_GPUS", probe)
    monkeypatch.setattr(environment, "DRIVER_DEVICES", [tmp_path])
    monkeypatch.setenv("VLLM_CUDA_COMPATIBILITY_PATH", str(tmp_path))

    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "0")
    with pytest.raises(UserError, match=r"(?s)libnewdriver.*VLLM_ENABLE_CUDA_COMPATIBILITY=1"):
        environment.visible_gpus()
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert environment.visible_gpus() == ["A100"]
