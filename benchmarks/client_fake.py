"""The client's own speed and memory, against a local server that answers at once.

python -m benchmarks.client_fake [--prompts 2000] [-n 50] [--words 400]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from conformative_client import Run

CONCURRENCY = 256


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds of wall and processor time, start-up included, and peak resident megabytes."""
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    if status:
        sys.exit("the client failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def report(url: str, folder: Path, num_prompts: int, n: int) -> None:
    prompts, out = folder / "prompts.txt", folder / "run"
    with prompts.open("w") as file:
        for number in range(num_prompts):
            print(number, "A lighthouse keeper finds a door in the sea. " * 3, file=file)
    options = ["--url", url, "--out", str(out), "-n", str(n), "--concurrency", str(CONCURRENCY)]
    command = [sys.executable, "-m", "conformative", "generate", str(prompts), *options, "--quiet"]
    wall_s, processor_s, peak_mb = measure(command)
    resume_s, _, resume_mb = measure(command)
    keys = [(sample.prompt_id, sample.index) for sample in Run(out).samples()]
    assert len(keys) == len(set(keys)) == num_prompts * n
    print(
        f"{len(keys):,} samples, {CONCURRENCY} in flight: {len(keys) / wall_s:,.0f} samples/s, "
        f"{1000 * processor_s / len(keys):.2f} ms of processor time each, peak {peak_mb:.0f} MB\n"
        f"the same command again: {resume_s:.1f} s, peak {resume_mb:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("-n", type=int, default=50, help="samples for each prompt")
    parser.add_argument("--words", default="400", help="in each reply")
    args = parser.parse_args()
    fake = [sys.executable, Path(__file__).parents[1] / "tests/client/fake.py"]
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen([*fake, "--words", args.words], stdout=subprocess.PIPE) as server,
    ):
        try:
            report(server.stdout.readline().decode().strip(), Path(folder), args.prompts, args.n)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
