"""`spread` against its rivals: how many samples worth keeping, and for how many tokens.

    python -m benchmarks.keepers PROMPTS --out DIR [--url URL] [-n 8] [--arms ...]
    conformative score DIR/*.jsonl --judge-url URL --metrics distinct_usable usable

Rows with `answers` (lists of aliases) or `answer` (a number) are marked here. The same command
again resumes.
"""

import argparse
import asyncio
import json
import re
from pathlib import Path
from statistics import mean

import httpx
import numpy as np

from conformative_client import read_prompts
from conformative_eval.models.embedder import Embedder
from conformative_server.commands.tables import markdown

EMBED = Embedder("sentence-transformers/all-MiniLM-L6-v2")
PLAIN = {"gamma": 1, "top_p": 0.95}
SETTINGS = {
    "peer": PLAIN,  # draws twice as many, and keeps those farthest apart
    "instruct": PLAIN,  # the first half of the peer's, if drawn; the second is instruct-again
    "spread": PLAIN | {"spread": 1},
    "default": {"gamma": 0.5},  # the server's own mixing
    "paper": {"gamma": 0.5, "top_p": 0.95, "control_tokens": "mix", "base_context": "same"},
    "min-p": {"gamma": 1, "min_p": 0.1, "temperature": 1.5},
    "xtc": {"gamma": 1, "min_p": 0.02, "xtc_probability": 0.5, "xtc_threshold": 0.1},
    "list": PLAIN,  # Verbalized Sampling (Zhang et al., 2025)
}
LIST_REQUEST = (
    "{prompt}\n\nGive {n} different responses to the request above as a numbered list, drawn from "
    "all that you might say. End each with its probability in brackets."
)


def farthest_apart(texts, n):
    """Start with the first, and keep adding the text farthest from the nearest one kept."""
    vectors = EMBED([text.strip() or "." for text in texts])
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    kept = [0]
    while len(kept) < n:
        nearest = (units @ units[kept].T).max(axis=1)
        nearest[kept] = np.inf
        kept.append(int(nearest.argmin()))
    return [texts[i] for i in sorted(kept)]


def list_items(reply, n):
    """A reply that is no list counts as one sample, and a short list as that many."""
    items = re.split(r"(?m)^\W{0,3}(?:Response )?\d+[.):]\**\s", reply)[1:] or [reply]
    chance = r"\s*[(\[](?:probability\W*)?[\d./]+\s*%?[)\]]"
    return [re.sub(chance, "", item, flags=re.IGNORECASE).strip() for item in items[:n]]


async def sample(client, arm, prompt, args):
    """The texts and the tokens spent, for each arm that this request serves."""
    n, max_tokens, text = args.n, args.max_tokens, prompt.prompt
    if arm == "list":
        n, max_tokens, text = 1, n * (max_tokens + 10), LIST_REQUEST.format(prompt=text, n=n)
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    body |= SETTINGS[arm] | {"n": 2 * n if arm == "peer" else n, "seed": args.seed}
    response = await client.post("/v1/chat/completions", json=body | {"return_token_ids": True})
    reply = response.raise_for_status().json()
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    lengths = [len(choice["token_ids"]) for choice in reply["choices"]]
    tokens = sum(lengths) + reply["usage"].get("spread", {}).get("dropped_tokens", 0)
    if arm == "peer":
        halves = {"instruct": slice(n), "instruct-again": slice(n, None)}
        plain = {name: (texts[half], sum(lengths[half])) for name, half in halves.items()}
        return plain | {arm: (farthest_apart(texts, n), tokens)}
    return {arm: (list_items(texts[0], args.n) if arm == "list" else texts, tokens)}


def rows_of(out, arm):
    path = out / f"{arm}.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {row["id"]: row for row in map(json.loads, lines)}


async def fill(arm, prompts, args):
    async def work():
        for prompt in missing:
            for name, (texts, tokens) in (await sample(client, arm, prompt, args)).items():
                row = {"id": prompt.id, "prompt": prompt.prompt, "generations": texts}
                if prompt.id not in rows_of(args.out, name):
                    with (args.out / f"{name}.jsonl").open("a") as file:
                        print(json.dumps(row | {"tokens": tokens}), file=file)

    done = rows_of(args.out, arm)
    missing = (prompt for prompt in prompts if prompt.id not in done)
    async with httpx.AsyncClient(base_url=args.url, timeout=None, trust_env=False) as client:
        await asyncio.gather(*(work() for _ in range(args.together)))


def marks(texts, columns):
    """Each text's mark: which valid answer it gives, or None."""
    if "answer" in columns:
        numbers = (re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in texts)
        return [0 if own and float(own[-1]) == columns["answer"] else None for own in numbers]

    def plain(text):
        return " ".join(re.findall(r"\w+", text.casefold())).removeprefix("the ")

    known = {plain(alias): i for i, aliases in enumerate(columns["answers"]) for alias in aliases}
    return [known.get(plain(text)) for text in texts]


def summary(arm, prompts, out):
    rows = rows_of(out, arm)
    line = {"Arm": arm, "Tokens a prompt": f"{mean(row['tokens'] for row in rows.values()):,.0f}"}
    closed = [p for p in prompts if p.columns.keys() & {"answer", "answers"}]
    if marked := [marks(rows[p.id]["generations"], p.columns) for p in closed]:
        line["Right"] = f"{mean(mark is not None for own in marked for mark in own):.0%}"
        line["Distinct right"] = f"{mean(len(set(own) - {None}) for own in marked):.2f}"
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("-n", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--together", type=int, default=4, help="requests in flight")
    parser.add_argument("--arms", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    prompts = read_prompts(args.prompts)
    for arm in args.arms:
        asyncio.run(fill(arm, prompts, args))
    print(markdown([summary(arm, prompts, args.out) for arm in args.arms]))


if __name__ == "__main__":
    main()
