"""vLLM's compiler passes, less the one that names kernels that the CPU platform lacks."""

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig


class PortablePassManager(PostGradPassManager):
    def configure(self, config: VllmConfig) -> None:
        super().configure(config)
        self.fix_functionalization = self.post_cleanup
