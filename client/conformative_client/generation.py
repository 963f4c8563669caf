"""The entry points: check everything, then fill a run folder."""

import asyncio
import secrets
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from conformative import UserError
from conformative_client.batch import Batch
from conformative_client.bodies import (
    SEED_RANGE,
    build_request,
    check_prompt,
    check_settings,
    for_model,
    resolve,
)
from conformative_client.containers import Source
from conformative_client.endpoint import Endpoint
from conformative_client.notices import notify
from conformative_client.progress import Progress
from conformative_client.prompts import Prompt, as_prompts, input_hash
from conformative_client.run import Manifest, Run
from conformative_client.settings import UNSHARDED, Server, Settings, Shard
from conformative_client.writer import lock

_SPARE_FILES = 256  # for whatever else the process has open


async def agenerate(
    prompts: Source,
    out: Path | str,
    settings: Settings | None = None,
    server: Server | None = None,
    *,
    n: int = 1,
    shard: Shard = UNSHARDED,
    progress: bool = True,
) -> Run:
    """Bring the folder `out` up to `n` samples of each prompt, fetching only what it lacks.

    `prompts` is a list of `Prompt`s and strings, or anything that `read_prompts` reads.
    Raises `IncompleteRun` if any sample is still missing at the end, and a plain `UserError`,
    before any sample is requested, for bad input, a wrong server or a folder of another run.
    """
    settings, server = settings or Settings(), server or Server()
    if n < 1:
        raise UserError(f"n is {n}, but must be at least 1.")
    if not 1 <= shard.number <= shard.total:
        raise UserError(f"there is no shard {shard}: shards count from 1/N to N/N.")
    run, every_prompt = Run(out), as_prompts(prompts)
    if begun_bare(run, every_prompt):
        every_prompt = [prompt.bare() for prompt in every_prompt]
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

    _allow_open_files(server.concurrency + _SPARE_FILES)
    with lock(run):
        if settings.seed is None:
            seed = run.manifest.settings.seed if run.is_begun else secrets.randbelow(SEED_RANGE)
            settings = settings.model_copy(update={"seed": seed})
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
        await Batch(run, manifest, endpoint, display).complete(ours)
    return run


def generate(
    prompts: Source,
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


def begun_bare(run: Run, prompts: Sequence[Prompt]) -> bool:
    """Whether the folder was begun from `Prompt.bare`. It must go on so, or hold two kinds."""
    if not (run.is_begun and any(run.samples())) or all(p.bare() == p for p in prompts):
        return False
    if is_bare := input_hash(p.bare() for p in prompts) == run.manifest.input_sha256:
        notify(
            f"{run.path} was begun without the input and system columns, unless its template "
            "places them, and goes on so. A new folder sends them."
        )
    return is_bare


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
