"""The entry points: check everything, then fill a run folder."""

import asyncio
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from conformative import UserError
from conformative_client.batch import Batch
from conformative_client.bodies import (
    build_request,
    check_prompt,
    check_settings,
    for_model,
    resolve,
)
from conformative_client.endpoint import Endpoint
from conformative_client.progress import Progress
from conformative_client.prompts import Prompt, identify, input_hash
from conformative_client.run import Manifest, Run
from conformative_client.settings import UNSHARDED, Server, Settings, Shard
from conformative_client.writer import lock

_SPARE_FILES = 256  # for whatever else the process has open


async def agenerate(
    prompts: Iterable[Prompt | str],
    out: Path | str,
    settings: Settings | None = None,
    server: Server | None = None,
    *,
    n: int = 1,
    shard: Shard = UNSHARDED,
    progress: bool = True,
) -> Run:
    """Bring the folder `out` up to `n` samples of each prompt, fetching only what it lacks.

    Raises `IncompleteRun` if any sample is still missing at the end, and a plain `UserError`,
    before any sample is requested, for bad input, a wrong server or a folder of another run.
    """
    settings, server = settings or Settings(), server or Server()
    if isinstance(prompts, str | Path):
        raise UserError("prompts must be a list. For a file, pass read_prompts(path).")
    if n < 1:
        raise UserError(f"n is {n}, but must be at least 1.")
    if not 1 <= shard.number <= shard.total:
        raise UserError(f"there is no shard {shard}: shards count from 1/N to N/N.")
    every_prompt = identify(prompts)
    input_sha256 = input_hash(every_prompt)
    check_settings(settings)
    for prompt in every_prompt:
        check_prompt(prompt, settings)

    endpoint, display = Endpoint(server), Progress(progress)
    model = await endpoint.find_model(settings.model, display.notify)
    settings = resolve(settings, model)
    if model.conformative is None:
        for prompt in every_prompt:
            for_model(build_request(prompt, settings)[1], model)

    ours = every_prompt[shard.number - 1 :: shard.total]
    manifest = Manifest(
        client_version=metadata.version("conformative"),
        model=model,
        settings=settings,
        input_sha256=input_sha256,
        num_prompts=len(ours),
        shard=shard,
        n=n,
    )
    _allow_open_files(server.concurrency + _SPARE_FILES)
    run = Run(out)
    with lock(run):
        await Batch(run, manifest, endpoint, server, display).complete(ours)
    return run


def generate(
    prompts: Iterable[Prompt | str],
    out: Path | str,
    settings: Settings | None = None,
    server: Server | None = None,
    *,
    n: int = 1,
    shard: Shard = UNSHARDED,
    progress: bool = True,
) -> Run:
    """`agenerate`, for code that has no event loop."""
    if _in_event_loop():
        raise UserError("an event loop is running, as in a notebook. Use `await agenerate(...)`.")
    return asyncio.run(
        agenerate(prompts, out, settings, server, n=n, shard=shard, progress=progress)
    )


def _in_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _allow_open_files(count: int) -> None:
    """Each request in flight is an open file, and macOS starts a process with room for 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:  # a negative limit is no limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < count else count, hard))
