"""The server for a pair: the user's own, or a `conformative serve` that lives while needed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conformative import UserError
from conformative.options import SUFFIXES
from conformative.processes import SERVE, LocalServer
from conformative_client import ServedModel, Server
from conformative_client.endpoint import Endpoint
from conformative_client.notices import notify
from conformative_eval.study.spec import Pair


@contextmanager
def serving(pair: Pair, server: Server, log: Path) -> Iterator[Server]:
    """Yield `server` if it was given a URL, and otherwise the same options for one of our own."""
    if "url" in server.model_fields_set:
        yield server
        return
    if not pair.instruct:
        raise UserError("the study names no model. Set instruct under [pair], or give --url.")
    base = ["--base", pair.base] if pair.base else []
    notify(f"starting a server for {pair.instruct} (its log is {log})")
    log.parent.mkdir(parents=True, exist_ok=True)
    with LocalServer([*SERVE, pair.instruct, *base, "--expose-base", *pair.serve], log) as own:
        yield server.model_copy(update={"url": own.url})


def served_model(server: Server, role: str | None) -> ServedModel:
    """The model for an arm's `model`, which is a role in the pair or a name."""
    endpoint = Endpoint(server)
    if role not in (None, "pair", *SUFFIXES):
        return asyncio.run(endpoint.find_model(role, notify))
    model = asyncio.run(endpoint.find_model(None, notify))
    if role in (None, "pair") or (role == "instruct" and model.conformative is None):
        return model
    try:
        return asyncio.run(endpoint.find_model(f"{model.id}:{role}", notify))
    except UserError:
        flag = "with --expose-base" if role == "base" else "without --min-gamma"
        raise UserError(
            f"{endpoint.name} does not list {model.id}:{role}. Use `conformative serve` {flag}, "
            "or leave that arm out with --arms."
        ) from None


def other_checkpoint(pair: Pair, model: ServedModel) -> str | None:
    """How `model` differs from the pair that the study asks for, if it does."""
    served = model.conformative or {"instruct": model.root}
    for role, wanted in (("instruct", pair.instruct), ("base", pair.base)):
        if wanted and served.get(role) and Path(wanted) != Path(served[role]):
            return f"the {role} model is {served[role]}, but the study asks for {wanted}"
    return None
