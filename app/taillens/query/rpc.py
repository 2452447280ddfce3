"""Calls the methods of an object in the server's process. `taillens.server.routes` is the other end.

An interface is a class: its public methods can be called, and their annotations give the encoding.
"""

import inspect
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import msgspec

from taillens_data import permissions
from taillens_data.errors import InputError, StoreBusyError, TaillensError
from taillens_data.query import Fetched
from taillens_data.tables import Rows
from taillens_data.wire import decode_fetched, decode_rows, encode_fetched, encode_rows

ADDRESS_FILE = "server.json"
PREFIX = "/internal"


@dataclass(frozen=True)
class Address:
    """Left beside the store by its server. Whoever may read it could also read the store itself."""

    url: str
    key: str  # stands in for the token, until the server stops
    certificate: str | None

    def save(self, folder: Path) -> None:
        permissions.replace_file(folder / ADDRESS_FILE, msgspec.json.encode(self))

    @staticmethod
    def forget(folder: Path) -> None:
        with suppress(OSError):  # a store may be read from a read-only folder
            (folder / ADDRESS_FILE).unlink()

    @classmethod
    def find(cls, folder: Path) -> "Address | None":
        try:
            return msgspec.json.decode((folder / ADDRESS_FILE).read_bytes(), type=cls)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        except PermissionError as error:
            raise InputError(
                f"The server that holds {folder} belongs to another user; run this command as that user."
            ) from error


def methods_of(interface: type) -> dict[str, inspect.Signature]:
    """Without `close`: a client closes its own connection, not the server's object."""
    methods = inspect.getmembers(interface, inspect.isfunction)
    return {name: inspect.signature(each) for name, each in methods if name[0] != "_" and name != "close"}


def path_of(interface: type, method: str) -> str:
    return f"{PREFIX}/{interface.__name__}/{method}"


def encode(value: object) -> bytes:
    """Tables travel as Arrow, and the rest as JSON."""
    if isinstance(value, Rows):
        return encode_rows(value)
    return encode_fetched(value) if isinstance(value, Fetched) else msgspec.json.encode(value)


def decode(data: bytes, kind: Any) -> Any:
    if kind is Rows:
        return decode_rows(data)
    return decode_fetched(data) if kind is Fetched else msgspec.json.decode(data, type=kind)


def decode_arguments(body: bytes, method: inspect.Signature) -> dict[str, Any]:
    given: dict[str, Any] = msgspec.msgpack.decode(body, type=dict[str, memoryview])  # an import is large
    parameters = list(method.parameters.values())[1:]
    return {each.name: decode(given[each.name], each.annotation) for each in parameters}


class Client:
    """Has the methods of `interface`."""

    read_only = False

    def __init__(self, interface: type, address: Address, folder: Path) -> None:
        self.address, self.folder = address, folder.absolute()
        self._interface, self._methods = interface, methods_of(interface)
        self._http = httpx.Client(
            base_url=address.url,
            headers={"authorization": f"Bearer {address.key}", "accept-encoding": "identity"},
            timeout=httpx.Timeout(3600, connect=5),
            verify=_trusting(address.certificate),
            trust_env=False,  # no proxy stands between a command and its own server
        )

    def close(self) -> None:
        self._http.close()

    @property
    def closed(self) -> bool:
        return self._http.is_closed

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._methods:
            raise AttributeError(name)
        method = self._methods[name]

        def call(*args: object, **kwargs: object) -> Any:
            bound = method.bind(None, *args, **kwargs)
            bound.apply_defaults()
            body = msgspec.msgpack.encode({key: encode(value) for key, value in bound.arguments.items()})
            return decode(self._post(path_of(self._interface, name), body), method.return_annotation)

        return call

    def _post(self, path: str, body: bytes) -> bytes:
        url = self.address.url
        try:
            response = self._http.post(path, content=body)
        except httpx.TransportError as error:
            raise StoreBusyError(
                f"The store is in use, but its server at {url} does not answer ({error}); try again."
            ) from error
        if response.status_code == httpx.codes.BAD_REQUEST:
            raise InputError(response.text)
        if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):
            raise InputError(f"The server at {url} runs another version of taillens; restart it.")
        if not response.is_success:
            raise TaillensError(f"The server at {url} answered {response.status_code}: {response.text}")
        return response.content


def _trusting(certificate: str | None) -> ssl.SSLContext:
    """Trusts the server's own certificate alone, which names its public host and not the loopback address."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if certificate is not None:
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(certificate)
    return context
