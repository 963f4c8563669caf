"""Refusals in OpenAI's shape, told to the caller and not to the log."""

import logging
from http import HTTPStatus

from starlette.responses import JSONResponse
from vllm.exceptions import GracefulHTTPError, VLLMClientError

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def refusal(status: int, message: str) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    return JSONResponse({"error": error}, status, _HEADERS.get(status))


def hide_client_errors() -> None:
    """vLLM logs a traceback for each stream that it refuses, and some quote the request."""

    def is_our_fault(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return not isinstance(error, VLLMClientError | GracefulHTTPError)

    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(is_our_fault)
