"""Why the engine did not start. vLLM tells the server's process only that it failed."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from conformative import UserError

# vLLM's advice when the KV cache is too small starts so. Its flag does nothing on our CPU platform.
VLLM_ADVICE = "Try increasing `gpu_memory_utilization`"
CPU_ADVICE = (
    "On a CPU the KV cache takes --kv-cache-memory-bytes, or by default at most half of the memory "
    "that the weights leave free. Stop other jobs, raise that flag, or lower --max-model-len."
)
NO_CAUSE = "Its last message is above. If it left none, the machine probably ran out of memory."


@contextmanager
def explained(on_cpu: bool) -> Iterator[None]:
    """Turn a failed start into a `UserError`, with the engine's own error if it was a fork.

    Guarded by test_a_context_beyond_memory_is_refused_with_the_length_that_fits.
    """
    logger = logging.getLogger("vllm.v1.engine.core")
    with tempfile.TemporaryFile("w+", encoding="utf-8") as causes:

        def note(record: logging.LogRecord) -> bool:
            if record.exc_info:
                print(*str(record.exc_info[1]).split(), file=causes, flush=True)
            return True

        logger.addFilter(note)  # A handler would be dropped when the engine sets its logging up.
        try:
            yield
        except RuntimeError as error:
            if not str(error).startswith("Engine core initialization failed"):
                raise
            causes.seek(0)
            cause = causes.readline().strip() or NO_CAUSE
            if on_cpu and VLLM_ADVICE in cause:
                cause = cause.partition(VLLM_ADVICE)[0] + CPU_ADVICE
            raise UserError(f"The engine did not start. {cause}") from None
        finally:
            logger.removeFilter(note)
