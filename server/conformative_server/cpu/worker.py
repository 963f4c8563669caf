"""The process that runs the model on the CPU."""

import ctypes
import gc
from typing import Any
from unittest.mock import patch

import numba
import psutil
import torch
from torch import Tensor
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.llama import LlamaModel
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed, startup_omp_num_threads
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

from conformative import UserError
from conformative_server.cpu import layers
from conformative_server.cpu.tape import Player

# Given the memory, the default KV cache holds this many tokens, enough for 64 stories at once.
CACHE_TOKENS = 49_152
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class CpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's own needs the compiled kernels.
        self.parallel_config.disable_custom_all_reduce = True
        current_platform.pre_register_and_update()

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        parallel = self.parallel_config
        self.num_local_ranks = parallel.local_world_size * parallel.data_parallel_size_local
        self.threads = min(torch.get_num_threads(), startup_omp_num_threads(self.num_local_ranks))
        # numba and torch share one OpenMP pool, which must not be resized between their calls.
        numba.config.THREADING_LAYER = "omp"
        numba.set_num_threads(min(self.threads, numba.config.NUMBA_NUM_THREADS))

        self.eager = self.compilation_config.mode == CompilationMode.NONE
        layers.select(self.eager)
        if self.model_config.is_moe or self.model_config.is_hybrid:
            from conformative_server.cpu import references  # slow to import

            references.install()
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = CPUModelRunner(self.vllm_config, self.device)
        gc.freeze()  # As vLLM does for a GPU. Loading would scan the whole heap five times.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # It leaves one thread, as suits a GPU.
        torch.set_num_threads(self.threads)
        config = self.vllm_config
        # These do work between the kernels, which a tape would miss.
        busy = config.lora_config or config.kv_transfer_config
        if self.eager and self.parallel_config.world_size == 1 and not busy:
            models = filter(None, [self.model_runner.model, self.model_runner.get_draft_model()])
            for module in (each for model in models for each in model.modules()):
                if type(module) is LlamaModel:
                    _replay(module)

    def compile_or_warm_up_model(self) -> Any:
        """Two requests compile every kernel. vLLM would send a full batch, which takes seconds."""
        # Keep freed logits in the heap. Faulting their pages in again costs more than sampling.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)
        with patch.object(self.scheduler_config, "max_num_seqs", 2):
            return super().compile_or_warm_up_model()

    def determine_available_memory(self) -> int:
        """Size the KV cache for the job: vLLM would take most of the machine's memory."""
        if not self.eager:
            self.model_runner.profile_run()
        free = psutil.virtual_memory().available / self.num_local_ranks
        if (asked := self.cache_config.kv_cache_memory_bytes) is not None:
            if asked > free:  # The system would kill this process, which leaves no message.
                raise UserError(
                    f"--kv-cache-memory-bytes asks for {asked / 2**30:.1f} GiB, but the weights "
                    f"leave only {free / 2**30:.1f} GiB of this machine's memory free."
                )
            return asked
        specs = [layer.spec for layer in self.model_runner.get_kv_cache_layer_configs().values()]
        token_bytes = sum(spec.page_size_bytes / spec.block_size for spec in specs)
        wanted = min(token_bytes * CACHE_TOKENS, free / 4)
        # One request at its longest, and the block that vLLM keeps back.
        least = token_bytes * (self.model_config.max_model_len + 2 * self.cache_config.block_size)
        return int(min(max(wanted, least), free / 2))


def _replay(model: Any) -> None:
    forward = model.forward
    player = Player(lambda embeds, positions: forward(None, positions, None, embeds))

    def replay(input_ids: Tensor, positions: Tensor, _: None, inputs_embeds: Any = None) -> Tensor:
        embeds = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        profiling = get_forward_context().attn_metadata is None
        return (player.forward if profiling else player)(embeds, positions)

    model.forward = replay
