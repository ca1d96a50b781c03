"""Where the server that holds the embedded index listens.

The server keeps its URL in a file under `data_dir`, and a lock on that file. The lock ends with the process, however
that ends, so a key is never sent to a port that the server has left.
"""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from gateway import private
from gateway.config import Config
from gateway.errors import ConfigError

_FILE = "knowledge-server.json"


class _Address(msgspec.Struct):
    url: str
    pid: int
    version: int = 1


@contextmanager
def announced(config: Config, listener: socket.socket) -> Iterator[None]:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    try:
        private.make_folder(config.data_dir)
        file = open(config.data_dir / _FILE, "ab", buffering=0, opener=private.opener)  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"data_dir {config.data_dir} cannot be written: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"Another server is using the knowledge base in {config.data_dir}, and only one process can open the "
                "embedded index. Replicas need rag.qdrant_url."
            ) from None
        file.truncate(0)
        file.write(msgspec.json.encode(_Address(url, os.getpid())))
        yield


def find(config: Config) -> str | None:
    """The URL of the other process, if any, that is serving this configuration's embedded index."""
    if config.rag.qdrant_url:
        return None
    try:
        with (config.data_dir / _FILE).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return None
            except BlockingIOError:
                address = msgspec.json.decode(file.read(), type=_Address)
    except (OSError, msgspec.DecodeError):
        return None
    return None if address.pid == os.getpid() else address.url
