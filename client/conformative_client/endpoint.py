"""One attempt at a time against an OpenAI-compatible server."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from conformative import UserError
from conformative_client.replies import Fatal, Rejected, Transient, error_text, retry_after_s
from conformative_client.run import ServedModel
from conformative_client.settings import Server

_PROMPT_REPLY_S = 15.0  # for a connection or the model list, which need no generation
_POLL_S = 0.5


class _ModelList(BaseModel):
    data: list[ServedModel]


class Endpoint:
    """A server's address and key. Its methods raise `Transient`, `Rejected` or `Fatal`."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._base_url = _base_url(server.url)
        self.name = str(self._base_url.copy_with(userinfo=b"", query=None))  # safe to show
        key = os.environ.get(server.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(
                f"{server.api_key_env} holds a character that no key has. Set it again."
            )
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = httpx.create_ssl_context()  # slow to build, so all connections share it
        self._urls: dict[str, httpx.URL] = {}

    def connect(self) -> httpx.AsyncClient:
        """A client for one request at a time.

        httpx's pool compares every request with every connection at each change, so one client
        with hundreds in flight spends all its time there.
        """
        timeout = httpx.Timeout(None, connect=_PROMPT_REPLY_S)
        return httpx.AsyncClient(headers=self._headers, verify=self._tls, timeout=timeout)

    async def find_model(self, name: str | None, notify: Callable[[str], None]) -> ServedModel:
        """The model called `name`, or the server's own. Every failure is a `UserError`."""
        deadline, notify_once = time.monotonic() + self.server.wait_s, cache(notify)
        async with self.connect() as client:
            while True:
                try:
                    return _choose(await self.models(client), name)
                except (Fatal, Rejected) as error:
                    raise UserError(f"{self.name}: {error}.") from None
                except Transient as error:
                    if time.monotonic() >= deadline:
                        raise UserError(
                            f"{self.name}: {error}. Check --url, or use --wait if the server "
                            "is still starting."
                        ) from None
                    notify_once(f"waiting for {self.name} ({error})")
                await asyncio.sleep(_POLL_S)

    async def models(self, client: httpx.AsyncClient) -> list[ServedModel]:
        response = await self.send(client, "GET", "models", timeout_s=_PROMPT_REPLY_S)
        try:
            return _ModelList.model_validate_json(response.content).data
        except ValidationError:
            raise Fatal("/models is not a list of models. Check --url") from None

    async def send(
        self,
        client: httpx.AsyncClient,
        method: str,
        path: str,
        body: Any = None,
        timeout_s: float = math.inf,
    ) -> httpx.Response:
        if path not in self._urls:
            self._urls[path] = self._base_url.copy_with(path=f"{self._base_url.path}/{path}")
        try:
            # httpx's own limits hold for each read, so a server that drips would never meet them.
            async with asyncio.timeout(min(timeout_s, self.server.timeout_s)):
                response = await client.request(method, self._urls[path], json=body)
        except (TimeoutError, httpx.TimeoutException):
            raise Transient("no reply in time") from None
        except httpx.ConnectError as error:
            raise Transient(f"cannot connect ({error})") from None
        except httpx.RequestError:
            raise Transient("the connection broke") from None
        status = response.status_code
        if response.is_success:
            return response
        problem = f"HTTP {status}: {error_text(response)}"
        if status in (408, 429) or status >= 500:
            raise Transient(problem, status, retry_after_s(response))
        # A gateway's moderation answers 403 too, but to one prompt and not to the model list.
        if status == 401 or (status == 403 and method == "GET"):
            raise Fatal(
                f"{problem}. Put the key in {self.server.api_key_env}, or name its variable "
                "with --api-key-env"
            )
        if status in (404, 405) or response.is_redirect:
            raise Fatal(f"/{path} gave {problem}. Check --url, --model and --format")
        raise Rejected(problem)


def _base_url(text: str) -> httpx.URL:
    """Accept a host, the API's root, or one of its endpoints, as people paste any of them."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UserError("--url must look like http://127.0.0.1:8000.")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.copy_with(path=path or "/v1")


def _choose(models: list[ServedModel], name: str | None) -> ServedModel:
    if name is None and models and (len(models) == 1 or models[0].conformative is not None):
        return models[0]
    for model in models:
        if model.id == name:
            return model
    served = ", ".join(model.id for model in models[:20]) or "nothing"
    problem = "there is no default model" if name is None else f'there is no model "{name}"'
    raise Fatal(f"{problem}. Choose with --model from: {served}{', ...' * (len(models) > 20)}")
