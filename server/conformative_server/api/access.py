"""Who may call the server. vLLM's own check guards only some prefixes of the path."""

import os
from argparse import Namespace
from hashlib import sha256
from ipaddress import ip_address
from secrets import compare_digest

from starlette.datastructures import URL, Headers
from starlette.responses import Response
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from conformative import UserError
from conformative_server.api.errors import refusal

KEY_VARIABLE = "VLLM_API_KEY"
NO_KEY_VARIABLE = "CONFORMATIVE_ALLOW_NO_KEY"

PROBES = ("/health", "/ping")
PAGES = ("/", "/playground", "/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json")
ASSETS = ("/playground/", "/static/")


def api_keys(args: Namespace) -> list[str]:
    """The keys, if any. Raises `UserError` if the server would be open by accident."""
    keys = args.api_key or ([os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else [])
    if not all(key and key.strip() for key in keys):
        raise UserError(f"The API key is empty. Give {KEY_VARIABLE} a value, or unset it.")
    local = args.uds or _is_loopback(args.host or "")
    if not (keys or local or os.environ.get(NO_KEY_VARIABLE) == "1"):
        raise UserError(
            f"Other machines can reach {args.host or 'every interface'}, and no key is set. "
            f"Set {KEY_VARIABLE}, use --host 127.0.0.1, or open the server to everyone with "
            f"--allow-no-key ({NO_KEY_VARIABLE}=1)."
        )
    return [key.strip() for key in keys]  # A secret made from a file ends with a line break.


class Access:
    """Closed unless listed above, so a route that vLLM adds later needs the key too."""

    def __init__(self, app: ASGIApp, args: Namespace) -> None:
        self.app, self.origins = app, args.allowed_origins
        self.digests = [_digest(key) for key in api_keys(args)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refused or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, headers = get_route_path(scope), Headers(scope=scope)
        if path in PROBES or path in PAGES or path.startswith(ASSETS):
            return None
        if self.digests:
            if not self._has_key(headers):
                return refusal(401, "Send the server's API key as `Authorization: Bearer KEY`.")
        elif "origin" in headers and not self._trusts(headers["origin"], URL(scope=scope)):
            return refusal(403, "Pages of this origin need an API key or --allowed-origins.")
        return None

    def _has_key(self, headers: Headers) -> bool:
        """OpenAI's clients send it as a bearer token, and Anthropic's in a header of its own."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(compare_digest(_digest(key), known) for key in offered for known in self.digests)

    def _trusts(self, origin: str, url: URL) -> bool:
        """Any site can point its own name at this machine, so a name proves no common origin."""
        if origin in self.origins or "*" in self.origins:
            return True
        host = url.hostname or ""
        return origin.partition("://")[2] == url.netloc and (host == "localhost" or _is_ip(host))


def _digest(key: str) -> bytes:
    """Digests have one length, so the time that comparing takes tells nothing about a key."""
    return sha256(key.encode()).digest()


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_ip(host) and ip_address(host).is_loopback)
