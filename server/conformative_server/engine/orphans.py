"""Ends an engine with the process that started it, or it would hold the GPUs for ever."""

import os
import signal
from multiprocessing import current_process, parent_process
from threading import Thread


def end_with_parent() -> None:
    """Guarded by test_a_killed_server_leaves_no_engine."""

    def watch() -> None:
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    if (parent := parent_process()) and current_process().name.startswith("EngineCore"):
        Thread(target=watch, daemon=True).start()
