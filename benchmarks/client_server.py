"""Tokens/s through `conformative serve` and the client, against the offline engine.

Both get the same requests in each round, in alternating order, after a round that warms them up.
Every sample runs to --max-tokens, and each round has new prompts, so that no cache helps.

python -m benchmarks.client_server [INSTRUCT] [--base BASE]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import harness
from conformative_client import Prompt, Server, Settings, generate
from conformative_client.bodies import build_request, sample_seed
from conformative_server.offline import load
from conformative_server.pair.config import DEFAULT_INSTRUCT
from conformative_server.pair.families import default_base


def over_http(url: str, prompts: list[Prompt], settings: Settings, n: int) -> int:
    with TemporaryDirectory() as out:
        run = generate(prompts, out, settings, Server(url=url), n=n, progress=False)
        return sum(stored.completion_tokens or 0 for stored in run.samples())


def offline(llm: Any, prompts: list[Prompt], settings: Settings, n: int) -> int:
    from vllm import SamplingParams

    chats, params = [], []
    for prompt in prompts:
        _, body = build_request(prompt, settings)
        messages, gamma, seed = body.pop("messages"), body.pop("gamma"), body.pop("seed")
        for index in range(n):
            chats.append(messages)
            own = {"seed": sample_seed(seed, index), "extra_args": {"gamma": gamma}}
            params.append(SamplingParams(**body, **own))
    replies = llm.chat(chats, params, use_tqdm=False)
    return sum(len(reply.outputs[0].token_ids) for reply in replies)


def tokens_per_s(sample: Callable[..., int], round_: int, args: argparse.Namespace) -> float:
    texts = (f"Day {round_}, island {i}: a door opens in the sea." for i in range(args.prompts))
    prompts = [Prompt(text, id=str(number)) for number, text in enumerate(texts)]
    max_tokens = args.max_tokens if round_ else 8
    settings = Settings(
        template="paper", gamma=0.5, max_tokens=max_tokens, extra_body={"ignore_eos": True}
    )
    started = time.perf_counter()
    num_tokens = sample(prompts, settings, args.n)
    assert num_tokens == args.prompts * args.n * max_tokens
    return num_tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instruct", nargs="?", default=DEFAULT_INSTRUCT)
    parser.add_argument("--base")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("-n", type=int, default=25, help="samples for each prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    args.base = args.base or default_base(args.instruct)

    with harness.Server(args.instruct, "--base", args.base) as server:
        sides = {
            "served": partial(over_http, server.url),
            "offline": partial(offline, load(args.instruct, args.base)),
        }
        shares = []
        for round_ in range(args.rounds + 1):
            order = sorted(sides, reverse=round_ % 2 == 0)
            rates = {name: tokens_per_s(sides[name], round_, args) for name in order}
            if round_:
                shares.append(rates["served"] / rates["offline"])
                print(*(f"{name} {rates[name]:.0f} tokens/s" for name in sides), flush=True)
    print(f"served / offline: {median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


if __name__ == "__main__":
    main()
