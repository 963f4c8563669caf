"""Ends a pair's engine with the process that started it, or it would hold the GPUs for ever."""

import os
import signal
from functools import wraps
from multiprocessing import parent_process
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import Any

from conformative_server.pair.config import PairConfig


def install() -> None:
    """Guarded by test_a_killed_server_leaves_no_engine."""
    from vllm.v1.engine.core import EngineCoreProc

    run_busy_loop = EngineCoreProc.run_busy_loop

    @wraps(run_busy_loop)
    def run_while_parent_lives(self: EngineCoreProc) -> Any:
        if (parent := parent_process()) and PairConfig.of(self.vllm_config.model_config):
            Thread(target=_stop_after, args=[parent], daemon=True).start()
        return run_busy_loop(self)

    EngineCoreProc.run_busy_loop = run_while_parent_lives


def _stop_after(parent: BaseProcess) -> None:
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
