"""Who may call the server. vLLM's own check guards only some prefixes of the path."""

import os
from argparse import Namespace
from contextlib import suppress
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address
from secrets import compare_digest

from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import Scope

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
    local = args.uds or ((address := _address(args.host or "")) and address.is_loopback)
    if not (keys or local or os.environ.get(NO_KEY_VARIABLE) == "1"):
        raise UserError(
            f"Other machines can reach {args.host or 'every interface'}, and no key is set. "
            f"Set {KEY_VARIABLE}, use --host 127.0.0.1, or open the server to everyone with "
            f"--allow-no-key ({NO_KEY_VARIABLE}=1)."
        )
    return [key.strip() for key in keys]  # A secret made from a file ends with a line break.


class Access:
    """Closed unless listed above, so a route that vLLM adds later needs the key too."""

    def __init__(self, args: Namespace) -> None:
        self.origins, self.digests = args.allowed_origins, [_digest(k) for k in api_keys(args)]

    def __call__(self, scope: Scope) -> JSONResponse | None:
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
        return origin.partition("://")[2] == url.netloc and bool(_address(url.hostname or ""))


def _digest(key: str) -> bytes:
    """Digests have one length, so the time that comparing takes tells nothing about a key."""
    return sha256(key.encode()).digest()


def _address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address("127.0.0.1" if host == "localhost" else host)
    return None
