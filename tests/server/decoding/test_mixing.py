"""The torch functions that a GPU runs. A CPU engine replaces some, so these run in a child."""

import subprocess
import sys

import pytest


@pytest.mark.extended
def test_the_gpu_checks_pass_on_a_cpu():
    flags = ["--device", "cpu", "--batches", "1", "5", "--vocabularies", "3000"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_sampler", *flags], check=True)
