"""Time and peak memory of `conformative score` and `conformative dataset` at the paper's size.

    python -m benchmarks.eval_scale score CORPUS [--stories 2650]
    python -m benchmarks.eval_scale dataset SOURCE [--stories 272600]

Both multiply a small file of real stories. `dataset` repeats them under new prompts. For `score`,
CORPUS comes from `conformative dataset`, each text draws its words from three stories, and the
cache is filled first with vectors of the default embedder's width, summed from a random one a word.
"""

import argparse
import json
import os
import random
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

_WIDTH = 1024
_WORDS = 385  # about 500 tokens
_GROUP = 50


def measure(*arguments: object) -> None:
    """The command's time, and the most memory that all its processes held at once."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "conformative", *map(str, arguments)])
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit("the command failed")
    print(f"{time.perf_counter() - start:.1f} s, peak {peak / 2**30:.2f} GiB")


def write_texts(corpus: Path, folder: Path, num_stories: int) -> None:
    import numpy as np
    from sklearn.feature_extraction.text import HashingVectorizer

    from conformative_eval import Embedder, read_texts
    from conformative_eval.scoring.design import cut_to_longest

    stories = [text.text.split(" ") for text in read_texts(corpus)]
    rng = random.Random(0)
    for name in ("samples", "human"):
        with (folder / f"{name}.jsonl").open("w") as file:
            for row in range(num_stories):
                words = rng.choices(
                    [w for story in rng.sample(stories, 3) for w in story], k=_WORDS
                )
                item = {"prompt": f"prompt {row // _GROUP}", "text": " ".join(words)}
                print(json.dumps(item), file=file)
    table = np.random.default_rng(0).normal(size=(2**14, _WIDTH)).astype(np.float32)
    embedder = Embedder(str(folder / "embedder"))
    embedder._encoder = lambda texts: HashingVectorizer(n_features=2**14).transform(texts) @ table

    samples = read_texts(folder / "samples.jsonl")
    human, _ = cut_to_longest(read_texts(folder / "human.jsonl"), {"": samples})
    everything = [part for text in samples + human for part in (text.prompt, text.text)]
    embedder(list(dict.fromkeys(everything)))


def write_fairseq(source: Path, folder: Path, num_stories: int) -> None:
    """As in WritingPrompts: about 97,000 prompts, of which 53 have many stories."""
    from conformative_eval.corpus.sources import read_pairs

    pairs, rng = list(read_pairs(str(source))), random.Random(0)
    with (
        (folder / "train.wp_source").open("w") as prompts,
        (folder / "train.wp_target").open("w") as stories,
    ):
        for row, (_, story) in enumerate(islice(cycle(pairs), num_stories)):
            group = rng.randrange(53 if row < 53 * 2 * _GROUP else 97_000)
            print(group, pairs[group % len(pairs)][0].strip(), file=prompts)
            print(" ".join(story.split()), row, file=stories)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["score", "dataset"])
    parser.add_argument("source", type=Path)
    parser.add_argument("--stories", type=int)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["CONFORMATIVE_CACHE"] = name
        if args.command == "dataset":
            write_fairseq(args.source, folder, args.stories or 272_600)
            return measure("dataset", folder, "--out", folder / "corpus.jsonl")
        (folder / "embedder").mkdir()
        (folder / "embedder/config.json").touch()
        write_texts(args.source, folder, args.stories or 2650)
        options = ["--reference", folder / "human.jsonl", "--embedder", folder / "embedder"]
        measure("score", folder / "samples.jsonl", *options)


if __name__ == "__main__":
    main()
