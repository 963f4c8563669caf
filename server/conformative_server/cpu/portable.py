"""vLLM's CPU platform, less the compiled kernels that the official wheel does not carry."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class PortableCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        import conformative_server.cpu.int8  # noqa: F401  Registers itself.

        # vLLM imports itself afresh to inspect each model class, only to keep CUDA out of this
        # process. Guarded by test_a_first_start_imports_vllm_once.
        registry._run_in_subprocess = lambda fn: fn()
        # By default vLLM runs Llama through Transformers and leaves fusion to the compiler.
        registry.ModelRegistry.register_model(
            "LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM"
        )

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "conformative_server.cpu.passes.PortablePassManager"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default

        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none"]
        if is_runtime_default(compilation.mode):  # Our kernels outrun the compiler's.
            compilation.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CUDAGraphMode

        from conformative_server.cpu.simd import LANES
        from conformative_server.cpu.tile import SPARE_ROWS

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "conformative_server.cpu.worker.CpuWorker"
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = LANES
        drafts = vllm_config.speculative_config
        if drafts and not drafts.num_speculative_tokens_per_batch_size:
            drafts.num_speculative_tokens_per_batch_size = [
                (size, size, SPARE_ROWS // size - 1) for size in range(1, SPARE_ROWS + 1)
            ]
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.compilation_config.post_init_cudagraph_sizes()

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config.is_hybrid:  # A block must hold a layer's recurrent state.
            Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "conformative_server.cpu.attention.PagedBackend"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Only the compiler needs attention wrapped as a torch operator, which slows each call."""
        from vllm.config import CompilationMode, get_current_vllm_config

        return get_current_vllm_config().compilation_config.mode != CompilationMode.NONE

    @classmethod
    @cache  # A second engine in the process would take our replacements for the originals.
    def register_triton_kernel_overrides(cls) -> None:
        import vllm.v1.worker.cpu.shm  # noqa: F401  Stands in for CUDA's streams and pinned memory.
        from vllm.triton_utils.dispatcher import register_kernels

        from conformative_server.cpu import batch, mixing, processors, sampling, speculation

        modules = batch, mixing, processors, sampling, speculation
        register_kernels({name: f for m in modules for name, f in m.REPLACEMENTS.items()})
