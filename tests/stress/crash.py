"""Kill the engine with SIGKILL during a batch run, restart the server, and count the samples."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Server, survivors
from conformative_client import Run


@dataclass(frozen=True)
class Outcome:
    num_before: int  # samples on disk when the server had ended
    num_lost: int  # missing at the end, cut short, or changed since the kill
    num_duplicates: int
    num_orphans: int
    server_status: int
    client_status: int
    exit_s: float  # from the kill until the server ended


def crash(server: Server, folder: Path, num_prompts: int, n: int, max_tokens: int = 32) -> Outcome:
    """One `conformative generate`, left to itself throughout. The server is up again after it."""
    prompts, run = folder / "prompts.txt", Run(folder / "run")
    prompts.write_text("".join(f"Write story number {i}.\n" for i in range(num_prompts)))
    command = [sys.executable, "-m", "conformative", "generate", prompts, "--out", run.path]
    command += [f"-n={n}", f"--max-tokens={max_tokens}", f"--url={server.url}"]
    command += ["--concurrency=16", "--retries=100", "--backoff=0.1"]
    client = subprocess.Popen(command)
    try:
        while client.poll() is None and len(list(run.samples())) < num_prompts * n // 4:
            time.sleep(0.05)
        processes, killed_at = server.processes(), time.monotonic()
        server.engine().kill()
        server_status = server.process.wait(120)
        exit_s, before = time.monotonic() - killed_at, list(run.samples())
        orphans = survivors(processes)
        server.start()
        client_status = client.wait()
    finally:
        client.kill()

    after = list(run.samples())
    whole = {(s.prompt_id, s.index) for s in after if s.finish_reason in ("stop", "length")}
    return Outcome(
        num_before=len(before),
        num_lost=num_prompts * n - len(whole) + sum(sample not in after for sample in before),
        num_duplicates=len(after) - len({(s.prompt_id, s.index) for s in after}),
        num_orphans=len(orphans),
        server_status=server_status,
        client_status=client_status,
        exit_s=round(exit_s, 1),
    )
