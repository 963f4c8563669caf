"""What Conformative adds to a sampling step: its exactness and its time. Needs only torch.

    PYTHONPATH=server python -m benchmarks.gpu_sampler

It fails if a step waits for the GPU. Top-p and the draw are vLLM's own kernels, so the engine's
tests cover those.
"""

import argparse
from contextlib import contextmanager
from functools import partial
from itertools import product

import torch
from torch.utils.benchmark import Timer

from conformative_server.decoding.mixing import fused_mix_base_, mix_base_
from conformative_server.decoding.truncation import exclude_top_choices, keep_typical

TOLERANCE = 1e-4
NUM_CONTROL = 16


def expected_mixture(instruct, base, valid, gamma):
    """The method in float64 probabilities, with the first ids as control tokens."""
    own = instruct.double().masked_fill(~valid, -torch.inf).softmax(-1)
    blend = gamma[:, None] * instruct.double() + (1 - gamma[:, None]) * base.double()
    shared = blend.masked_fill(~valid, -torch.inf)[:, NUM_CONTROL:].softmax(-1)
    control = own[:, :NUM_CONTROL]
    return torch.cat([control, shared * (1 - control.sum(-1, keepdim=True))], -1).log()


def typical_mass_error(scores, kept, mass):
    """How far the kept tokens are from being the fewest most typical ones that hold `mass`."""
    logprobs = scores.double().log_softmax(-1)
    probs = logprobs.exp()
    distance = (logprobs + torch.special.entr(probs).sum(-1, keepdim=True)).abs()
    edge = distance.masked_fill(~kept, 0).amax(-1, keepdim=True)
    nearer = distance < edge - 1e-4
    errors = mass - (probs * kept).sum(-1), (probs * nearer).sum(-1) - mass
    return max(*(error.max().item() for error in errors), (nearer & ~kept).any().item(), 0)


@contextmanager
def no_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def check(batch, vocab, device):
    """One row of the table."""
    torch.manual_seed(0)
    instruct, base = (3 * torch.randn(2, batch, vocab, device=device)).bfloat16()
    instruct[:, 0] = 12
    valid = instruct > 2
    gamma, mass = torch.rand(batch, device=device), torch.full((batch,), 0.9, device=device)
    control_ids = torch.arange(NUM_CONTROL, device=device)
    keep = torch.ones(batch, NUM_CONTROL, dtype=torch.bool, device=device)
    truncated = instruct.float().masked_fill(~valid, -torch.inf)

    def mix(scores, way=fused_mix_base_):
        way(scores, instruct, base, vocab, 1 - gamma, control_ids, keep)
        return scores

    xtc = partial(exclude_top_choices, truncated, 1 - mass, mass, control_ids[1:])
    mix(truncated.clone())  # compiles
    with no_waiting(device):
        xtc()
        mixed, typical = mix(truncated.clone()), keep_typical(truncated, mass)
    expected = expected_mixture(instruct, base, valid, gamma)
    error = (mixed.log_softmax(-1) - expected)[valid].abs().max().item()
    assert error < TOLERANCE and mixed.isfinite().equal(valid), error
    assert typical_mass_error(truncated, typical.isfinite(), mass) < TOLERANCE

    steps = [partial(mix, mixed, way) for way in (fused_mix_base_, mix_base_)]
    steps += [partial(keep_typical, truncated, mass), xtc]
    times = [Timer("step()", globals={"step": step}).timeit(10).median * 1e3 for step in steps]
    return f"| {batch} | {vocab:,} | {error:.0e} |" + "".join(f" {ms:.3f} |" for ms in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--vocabularies", type=int, nargs="+", default=[32_768, 128_256, 256_000])
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", torch.__version__)
    print("| Batch | Vocabulary | Largest error | Mix, ms | Unfused, ms | Typical, ms | XTC, ms |")
    print("|---" * 7 + "|")
    for batch, vocab in product(args.batches, args.vocabularies):
        print(check(batch, vocab, args.device), flush=True)


if __name__ == "__main__":
    main()
