"""Tokens/s through `conformative serve` and the client, against the offline engine.

Both get the same requests in each round, after a round that warms them up. Every sample runs to
--max-tokens, and each round has new prompts, so neither gains from an earlier round's cache.

python -m benchmarks.client_server [INSTRUCT] [--base BASE]
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import harness
from conformative_client import Prompt, Server, Settings, generate
from conformative_client.bodies import build_request, sample_seed
from conformative_server.offline import load
from conformative_server.pair import DEFAULT_INSTRUCT, default_base

Sampler = Callable[[list[Prompt], Settings], int]  # returns the number of tokens made


def rates(sample: Sampler, args: argparse.Namespace) -> list[float]:
    measured = []
    for round_ in range(args.rounds + 1):
        texts = (f"Day {round_}, island {i}: a door opens in the sea." for i in range(args.prompts))
        prompts = [Prompt(text, id=str(number)) for number, text in enumerate(texts)]
        max_tokens = args.max_tokens if round_ else 8
        settings = Settings(
            template="paper", gamma=0.5, max_tokens=max_tokens, extra_body={"ignore_eos": True}
        )
        started = time.perf_counter()
        num_tokens = sample(prompts, settings)
        measured.append(num_tokens / (time.perf_counter() - started))
        assert num_tokens == args.prompts * args.n * max_tokens
    return measured[1:]


def over_http(args: argparse.Namespace) -> list[float]:
    def sample(prompts: list[Prompt], settings: Settings) -> int:
        with TemporaryDirectory() as out:
            run = generate(prompts, out, settings, Server(url=server.url), n=args.n, progress=False)
            return sum(stored.completion_tokens or 0 for stored in run.samples())

    with harness.Server(args.instruct, "--base", args.base) as server:
        return rates(sample, args)


def offline(args: argparse.Namespace) -> list[float]:
    llm = load(args.instruct, args.base)
    from vllm import SamplingParams

    def sample(prompts: list[Prompt], settings: Settings) -> int:
        chats, params = [], []
        for prompt in prompts:
            _, body = build_request(prompt, settings)
            messages, gamma, seed = body.pop("messages"), body.pop("gamma"), body.pop("seed")
            for index in range(args.n):
                chats.append(messages)
                own = {"seed": sample_seed(seed, index), "extra_args": {"gamma": gamma}}
                params.append(SamplingParams(**body, **own))
        replies = llm.chat(chats, params, use_tqdm=False)
        return sum(len(reply.outputs[0].token_ids) for reply in replies)

    return rates(sample, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instruct", nargs="?", default=DEFAULT_INSTRUCT)
    parser.add_argument("--base")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("-n", type=int, default=25, help="samples for each prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    args.base = args.base or default_base(args.instruct)
    served, direct = over_http(args), offline(args)
    for name, values in {"client and server": served, "offline engine": direct}.items():
        print(f"{name}: {', '.join(f'{rate:.0f}' for rate in values)} tokens/s")
    print(f"ratio of the medians: {median(served) / median(direct):.1%}")


if __name__ == "__main__":
    main()
