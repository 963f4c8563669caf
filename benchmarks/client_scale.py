"""Time and peak memory of reading many prompts, exporting as many samples, and scoring one prompt.

    python -m benchmarks.client_scale [--rows 1000000] [--group 5000]

Each step has a process of its own. A prompt has 25 words and a topic, and a sample 100 words.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import batched, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.client_fake import CONCURRENCY, measure
from conformative_client import Manifest, Run, Sample, ServedModel, Settings, Shard
from conformative_client.writer import open_logs

READ = """
import sys
from conformative_client import read_prompts
assert len(read_prompts(sys.argv[1])) == int(sys.argv[2])
"""
EXPORTS = (
    ["all.jsonl"],
    ["all.parquet"],
    ["all.csv"],
    ["chats.parquet", "--messages", "--drop-duplicates", "--drop-cut-off"],
)


def texts(num_words: int, seed: int) -> Iterator[str]:
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]
    while True:
        yield " ".join(rng.choices(words, k=num_words))


def write_inputs(folder: Path, num_rows: int) -> None:
    from pyarrow.json import read_json
    from pyarrow.parquet import write_table

    prompts, stories, rng = texts(25, 0), texts(100, 1), random.Random(2)
    manifest = Manifest(
        client_version="",
        model=ServedModel(id="pair"),
        settings=Settings(seed=0),
        input_sha256="",
        num_prompts=num_rows,
        shard=Shard(),
        n=1,
    )
    (folder / "run").mkdir()
    with (
        (folder / "prompts.jsonl").open("w") as file,
        open_logs(Run(folder / "run"), manifest) as (samples, _),
    ):
        for in_flight in batched(range(num_rows), CONCURRENCY):
            for number in rng.sample(in_flight, len(in_flight)):  # Replies come in any order.
                row = {"prompt": next(prompts), "topic": f"topic {number % 100}"}
                print(json.dumps(row), file=file)
                reply = {"text": next(stories), "finish_reason": "stop", "seed": number}
                samples.append(Sample(prompt_id=str(number), index=0, incipit="", **row, **reply))
    write_table(read_json(folder / "prompts.jsonl"), folder / "prompts.parquet")


def report(label: str, *arguments: object) -> None:
    wall_s, processor_s, peak_mb = measure([sys.executable, *map(str, arguments)])
    print(f"{label}: {wall_s:.1f} s, {processor_s:.1f} s of processor time, peak {peak_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--group", type=int, default=5000, help="samples of the prompt to score")
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        # Elsewhere, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, folder, args.rows).result()
        for file in ("prompts.jsonl", "prompts.parquet"):
            report(f"read {file}", "-c", READ, folder / file, args.rows)
        for file, *flags in EXPORTS:
            command = ["-m", "conformative", "export", folder / "run", "--out", folder / file]
            report(" ".join(["export", file, *flags]), *command, *flags)
            (folder / file).unlink()
        group = {"prompt": "A heist", "generations": list(islice(texts(100, 1), args.group))}
        (path := folder / "group.jsonl").write_text(json.dumps(group))
        report("score one prompt", "-m", "conformative", "score", path, "--metrics", "vendi_ngram")


if __name__ == "__main__":
    main()
