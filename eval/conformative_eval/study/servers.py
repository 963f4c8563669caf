"""The server for a pair: the user's own, or a `conformative serve` that lives while needed."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from conformative import UserError
from conformative.options import SUFFIXES
from conformative.processes import SERVE, LocalServer
from conformative_client import ServedModel, Server
from conformative_client.endpoint import Endpoint
from conformative_client.notices import notify
from conformative_eval.study.spec import Pair


class Servers(ExitStack):
    """The server at the user's URL. Without one it starts its own when asked, one at a time."""

    def __init__(self, given: Server, out: Path) -> None:
        super().__init__()
        self.are_own = "url" not in given.model_fields_set
        self._server, self._log = given, out / "server.log"
        self._running: Pair | None = None

    def of(self, pair: Pair) -> Server:
        if self.are_own and pair != self._running:
            if not pair.instruct:
                raise UserError("the study names no model. Set pair.instruct, or give --url.")
            self.close()
            notify(f"starting a server for {pair.instruct} (its log is {self._log})")
            self._log.parent.mkdir(parents=True, exist_ok=True)
            command = [*SERVE, pair.instruct, *(["--base", pair.base] if pair.base else [])]
            url = self.enter_context(LocalServer([*command, *pair.serve], self._log)).url
            self._server, self._running = self._server.model_copy(update={"url": url}), pair
        return self._server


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
