"""The defaults and checks that apply whenever vLLM is configured with a pair, by whatever route."""

import os

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from conformative import UserError
from conformative_server import hooks
from conformative_server.engine.towers import Towers
from conformative_server.pair.checkpoint import LOAD_FORMATS
from conformative_server.pair.config import PairConfig


class PairSetup(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(config: ModelConfig) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        hooks.install()
        pair = PairConfig.parse(getattr(config.hf_config, "conformative", {}))
        config.towers = towers = Towers.read(config, pair)

        limit = towers.base.max_model_len
        if (config.original_max_model_len or 0) > limit:
            raise UserError(f"--max-model-len is beyond the {limit} tokens that {pair.base} reads.")
        config.max_model_len = min(config.max_model_len, limit)
        # As `--max-model-len -1`: the engine lowers the limit to what its KV cache can hold.
        # Guarded by test_the_default_context_is_what_memory_and_both_models_allow.
        config.original_max_model_len = config.original_max_model_len or -1

        # Report the distribution that was sampled.
        config.logprobs_mode = (
            "processed_logits" if config.logprobs_mode.endswith("logits") else "processed_logprobs"
        )
        # Checkpoints ship top-k and temperatures that undo the diversity. This keeps the stop ids.
        if config.generation_config == "auto":
            config.generation_config = "vllm"

    @staticmethod
    def verify_and_update_config(config: VllmConfig) -> None:
        parallel, load_format = config.parallel_config, config.load_config.load_format
        unsupported = {
            "Speculative decoding": config.speculative_config is not None,
            "VLLM_USE_RUST_FRONTEND=1": envs.VLLM_USE_RUST_FRONTEND,
            "Watermarking": config.watermark_config is not None,
            "--enable-prompt-embeds": config.model_config.enable_prompt_embeds,
            "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "--enable-dbo": parallel.enable_dbo,
            f"--runner {config.model_config.runner}": config.model_config.runner_type != "generate",
            f"--load-format {load_format}": load_format not in (*LOAD_FORMATS, "dummy"),
        }
        for feature, requested in unsupported.items():
            if requested:
                raise UserError(f"{feature} does not work with a conformative pair.")
        # Any error comes now, and once, rather than from every worker.
        Towers.of(config.model_config).base_quant_config(config.load_config)
