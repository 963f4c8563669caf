"""Refusals in OpenAI's shape."""

from http import HTTPStatus

from starlette.responses import JSONResponse

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def refusal(status: int, message: str) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    return JSONResponse({"error": error}, status, _HEADERS.get(status))
