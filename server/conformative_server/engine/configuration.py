"""The defaults and checks that apply whenever vLLM is configured with a pair, by whatever route."""

import os
from copy import copy
from dataclasses import replace

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.config import iter_rope_parameters

from conformative import UserError
from conformative_server import hooks
from conformative_server.engine.reasoning import markers_asked_for
from conformative_server.engine.towers import Towers, unsuited
from conformative_server.pair.checkpoint import LOAD_FORMATS
from conformative_server.pair.config import ARCHITECTURE, PairConfig


class PairSetup(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(config: ModelConfig) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        hooks.install()
        pair = PairConfig.parse(getattr(config.hf_config, "conformative", {}))
        config.towers = towers = Towers.read(config, pair)
        _take_traits(config, towers)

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
            "VLLM_USE_RUST_FRONTEND=1": envs.VLLM_USE_RUST_FRONTEND,
            "Watermarking": config.watermark_config is not None,
            "--enable-prompt-embeds": config.model_config.enable_prompt_embeds,
            "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
            "--enable-eplb": parallel.enable_eplb,
            "--enable-dbo": parallel.enable_dbo,
            f"--runner {config.model_config.runner}": config.model_config.runner_type != "generate",
            f"--load-format {load_format}": load_format not in (*LOAD_FORMATS, "dummy"),
        }
        if drafts := config.speculative_config:
            check = drafts.rejection_sample_method
            unsupported |= {
                f"Speculation by {drafts.method}": drafts.method not in ("draft_model", "ngram"),
                f"The rejection sampler {check!r}": check != "standard",
                "Adaptive verification": drafts.enable_adaptive_verification,
                "Speculation in a pipeline": parallel.pipeline_parallel_size > 1,
                "Speculation with recurrent layers": config.model_config.is_hybrid,
            }
        for feature, requested in unsupported.items():
            if requested:
                raise UserError(f"{feature} does not work with a conformative pair.")
        towers = Towers.of(config.model_config)
        config.model_config.towers = towers.with_reasoning(
            markers_asked_for(config, towers.tokenizer)
        )
        # Any error comes now, and once, rather than from every worker.
        towers.base_quant_config(config.load_config)
        for tower in towers.models.values():  # Each architecture's own hook sets shared options.
            alone = copy(config)
            alone.model_config, tower.max_model_len = tower, config.model_config.max_model_len
            alone.try_verify_and_update_config()
            if parallel.pipeline_parallel_size > 1 and not tower.is_pp_supported:
                raise unsuited(tower, "has no pipeline parallelism")


def _take_traits(config: ModelConfig, towers: Towers) -> None:
    """vLLM reads these from an architecture's name, which the pair's own name hides.

    Guarded by test_each_tower_is_set_up_as_if_its_model_were_alone.
    """
    instruct = towers.instruct
    config._model_info = replace(
        config._model_info,
        is_hybrid=instruct.is_hybrid,
        has_inner_state=instruct.has_inner_state,
        supports_lora=instruct.is_lora_supported,
    )
    config.model_arch_config = copy(instruct.model_arch_config)
    config.model_arch_config.architectures = [ARCHITECTURE]
    for parameters in iter_rope_parameters(config.hf_text_config):
        parameters.pop("mrope_section", None)  # Text needs one row of positions, not three.
