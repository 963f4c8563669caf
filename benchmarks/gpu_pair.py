"""The pair beside one model and beside Transformers, at the shape of Llama 3.1 8B.

    python -m benchmarks.gpu_pair

The weights are random, so it needs no model hub. Each system has the GPU to itself, in a process
of its own, and makes token ids with no HTTP and no text.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from conformative_server import environment
from conformative_server.commands.bench.workload import TOP_P, Cell
from conformative_server.commands.tables import markdown
from conformative_server.pair.sizing import GIB

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
NUM_LAYERS = 32
ROUNDS = 3
SINGLE, PAIR, PEER = "vLLM, one model", "The pair, gamma 0.5", "Transformers, gamma 0.5"


def describe_gpu():
    """Its name, and how many layers of the pair it holds with room for the jobs."""
    import torch

    gpu = torch.cuda.get_device_properties(0)
    return gpu.name, min(NUM_LAYERS, int(gpu.total_memory / GIB) - 8)


def write_pair(folder, num_layers, cells):
    """The folders of two models without weights, and each cell's job."""
    from transformers import LlamaConfig

    from benchmarks.made_up import made_up_tokenizers

    folders = [str(Path(folder, name)) for name in ("instruct", "base")]
    tokenizers = made_up_tokenizers(SHAPE["vocab_size"])
    for own, tokenizer in zip(folders, tokenizers, strict=True):
        config = LlamaConfig(**SHAPE, num_hidden_layers=num_layers, dtype="bfloat16")
        config.architectures, config.eos_token_id = ["LlamaForCausalLM"], tokenizer.eos_token_id
        config.save_pretrained(own)
        tokenizer.save_pretrained(own)
    return folders, {str(cell): cell.job(tokenizers[0], gamma=0.5) for cell in cells}


def rates(run, jobs):
    """Tokens a second for each job: the median round, after one to warm up."""

    def rate(job):
        start = time.perf_counter()
        return sum(map(len, run(job))) / (time.perf_counter() - start)

    return {name: median([rate(job) for _ in range(ROUNDS + 1)][1:]) for name, job in jobs.items()}


def generate(llm, job, **options):
    from vllm import SamplingParams

    params = SamplingParams(
        top_p=TOP_P,
        max_tokens=job.new_tokens,
        ignore_eos=True,
        detokenize=False,
        extra_args=options,
    )
    llm.reset_prefix_cache()
    return [done.outputs[0].token_ids for done in llm.generate(job.prompts, params, use_tqdm=False)]


def memory(worker):
    """The KV cache, and the peak of sampling a full batch at its most costly."""
    import torch

    runner = worker.model_runner
    with torch.inference_mode():
        _, hidden_states = runner._dummy_run(runner.max_num_reqs, skip_attn=True, is_profile=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runner._dummy_sampler_run(hidden_states)
    cache = runner.kv_cache_config.num_blocks * runner.cache_config.block_size
    peak = (torch.cuda.max_memory_allocated() - before) / GIB
    return f"{cache:,} tokens of KV cache; {peak:.2f} GiB to sample {len(hidden_states)} rows"


def time_vllm(folders, jobs, *, paired):
    from vllm import LLM

    from conformative_server.offline import load

    start = time.perf_counter()
    if paired:
        llm = load(*folders, load_format="dummy")
        systems = {PAIR: {"gamma": 0.5}, "The pair, gamma 1": {"gamma": 1.0}}
    else:
        llm = LLM(folders[0], load_format="dummy", max_model_len=-1)
        systems = {SINGLE: {}}
    ready_s = time.perf_counter() - start
    timed = {name: rates(partial(generate, llm, **own), jobs) for name, own in systems.items()}
    note = f"{next(iter(systems))}: ready in {ready_s:.0f} s; {llm.collective_rpc(memory)[0]}."
    llm.llm_engine.engine_core.shutdown()
    return timed, note


def time_transformers(folders, jobs):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from conformative_server.commands.bench.peer import TransformersPair

    def at_random(folder, dtype):
        with torch.device("cuda"):
            config = AutoConfig.from_pretrained(folder)
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    pair = TransformersPair(*folders, "bfloat16", "cuda", load=at_random)
    timed = {}
    for name, job in jobs.items():
        try:
            timed |= rates(lambda job: [reply.token_ids for reply in pair.run(job)], {name: job})
        except torch.OutOfMemoryError:
            break
    return {PEER: timed}, f"{PEER}: one batch, with no CUDA graphs."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=["1x128", "50x128", "256x128"])
    cells = [*map(Cell.parse, parser.parse_args().cells)]
    os.environ[environment.DEVICE_VARIABLE] = "gpu"
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to send `memory` to our own engine
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    environment.prepare()

    timed, notes = {}, []
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as apart:
        gpu, num_layers = apart.submit(describe_gpu).result()
        folders, jobs = write_pair(folder, num_layers, cells)
        single, pair = (partial(time_vllm, paired=paired) for paired in (False, True))
        for system in pair, single, time_transformers:
            own, note = apart.submit(system, folders, jobs).result()
            print(own, note, flush=True)
            timed |= own
            notes.append(note)

    def cell(name, job):
        if job not in timed[name]:
            return "out of memory"
        return f"{timed[name][job]:,.0f} ({timed[name][job] / timed[SINGLE][job]:.2f})"

    versions = (f"{name} {version(name)}" for name in ("vllm", "torch", "triton", "transformers"))
    print(f"\n{gpu}, {', '.join(versions)}. {num_layers} of {NUM_LAYERS} layers, in bfloat16.")
    print("Tokens/s for REQUESTSxTOKENS, and in brackets as a share of one model's:\n")
    print(markdown([{"System": name} | {job: cell(name, job) for job in jobs} for name in timed]))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
