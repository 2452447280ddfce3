"""The one server that a run may contact, and its API key."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

import httpx

from taillens_collectors.core.addresses import http_url
from taillens_data.errors import InputError

MAX_BYTES = 16 * 2**20  # of a whole answer, or of one line of a stream
_MAX_MESSAGE = 300


class TooLargeError(Exception):
    pass


class Endpoint:
    def __init__(self, url: str, key_variable: str) -> None:
        # The address is not repeated in these, since it may hold a password.
        if (address := http_url(url)) is None:
            raise InputError("URL is not a server's address: give one like http://localhost:8000.")
        if address.userinfo:
            raise InputError(f"URL holds a password: leave it out, and put the API key in {key_variable}.")
        self.key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no API key has: set it again.")
        self._address, self.name = address, address.netloc.decode()
        path = address.path.rstrip("/")
        self.chat_only = path.endswith("/chat/completions")
        if path.endswith("/completions"):
            self.api_path = path.removesuffix("/completions").removesuffix("/chat")
        else:
            self.api_path = path.removesuffix("/v1") + "/v1"
        self.root_path = self.api_path.removesuffix("/v1")
        try:
            self._tls = httpx.create_ssl_context()
        except OSError as error:
            raise InputError(f"The certificates cannot be read ({error}): check SSL_CERT_FILE.") from None

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    @asynccontextmanager
    async def open(self, path: str, body: bytes | None = None) -> AsyncIterator[httpx.Response]:
        """A GET, or with a body a POST. The caller bounds its time.

        A bare transport follows no redirect and uses no proxy. Each request has its own, so that none waits
        for a connection, and hanging up cancels just that one.
        """
        headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",
            "user-agent": "taillens",
        }
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        url = self._address.copy_with(path=path)
        request = httpx.Request("GET" if body is None else "POST", url, headers=headers, content=body)
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            yield await transport.handle_async_request(request)

    def quotable(self, message: str) -> str:
        """A server's words, on one line and without the key, which some repeat."""
        safe = message.replace(self._key, "[API key]") if self._key else message
        return " ".join(safe.split())[:_MAX_MESSAGE]


async def whole(response: httpx.Response) -> bytes:
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > MAX_BYTES:
            raise TooLargeError
    return bytes(body)


async def lines(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    """httpx's own would also split at the line separators of Unicode, which an answer may hold."""
    rest = b""
    async for piece in response.aiter_bytes():
        *ended, rest = (rest + piece).split(b"\n")
        for line in ended:
            yield line
        if len(rest) > MAX_BYTES:
            raise TooLargeError
    yield rest
