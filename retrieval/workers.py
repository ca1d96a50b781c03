"""Parses files in other processes, so that one which crashes its parser, or never ends, is only refused.

A worker takes seconds to load its libraries. So it reads file after file, and ends when it has had none for a while.
"""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import msgspec

from retrieval.errors import DocumentError
from retrieval.types import Document

MAX_SECONDS = 600
OCR_SECONDS = 480
"""No picture is begun after this, so that a long scan gives its first pages and a warning."""
MAX_MEMORY_BYTES = 3_000_000_000
MAX_TEXT_BYTES = 200_000_000
IDLE_SECONDS = 120
_POLL_SECONDS = 0.1

_places = threading.Semaphore(2)
_idle: list["_Worker"] = []


class Parsed(msgspec.Struct):
    documents: list[Document]
    warning: str | None


class _Request(msgspec.Struct):
    name: str
    data: bytes
    seconds: float
    ocr_seconds: float
    memory_bytes: int


def parse(name: str, data: bytes, check: Callable[[], None]) -> Parsed:
    while not _places.acquire(timeout=_POLL_SECONDS):
        check()
    try:
        worker = _idle_worker() or _Worker()
        try:
            reply = worker.ask(_Request(name, data, MAX_SECONDS, OCR_SECONDS, MAX_MEMORY_BYTES), check)
        except BaseException:
            worker.stop()
            raise
        worker.rest()
    finally:
        _places.release()
    if isinstance(reply, str):
        raise DocumentError(reply)
    return reply


def _idle_worker() -> "_Worker | None":
    with suppress(IndexError):
        while True:
            worker = _idle.pop()
            if worker.wake():
                return worker
            worker.stop()
    return None


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._retirement: threading.Timer | None = None
        # It gets none of the server's secrets. One thread for numpy, since each reserves memory.
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from retrieval.workers import serve; serve({theirs.fileno()})"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ctrl-C would have a sound file refused
            )

    def ask(self, request: _Request, check: Callable[[], None]) -> Parsed | str:
        """What it read, or why it could not."""
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(request))
            while not self._connection.poll(_POLL_SECONDS):
                check()
            reply: Parsed | str = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Parsed | str)
        except (EOFError, OSError):
            if self._process.wait() == -signal.SIGALRM:
                raise DocumentError(f"it takes more than {request.seconds:g} s to read; split it") from None
            raise DocumentError("its reader crashed, so it is damaged or needs too much memory") from None
        return reply

    def rest(self) -> None:
        self._retirement = threading.Timer(IDLE_SECONDS, self._retire)
        self._retirement.daemon = True
        self._retirement.start()
        _idle.append(self)

    def wake(self) -> bool:
        """Whether it is still there."""
        if self._retirement:
            self._retirement.cancel()
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _retire(self) -> None:
        with suppress(ValueError):  # it has just been taken
            _idle.remove(self)
            self.stop()


def serve(descriptor: int) -> None:
    """The worker's side. It keeps its own limits, so they hold even if the server is killed."""
    logging.disable()  # what the libraries say of a file may quote it
    warnings.simplefilter("ignore")
    sys.modules["torch"] = None  # type: ignore[assignment]  # Docling would spend seconds on it, and not use it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        while True:
            connection.send_bytes(_answer(msgspec.msgpack.decode(connection.recv_bytes(), type=_Request)))
    os._exit(0)


def _answer(request: _Request) -> bytes:
    from retrieval import loaders

    with suppress(ValueError):  # the system's own limit is lower, or it has none of this kind
        resource.setrlimit(resource.RLIMIT_DATA, (request.memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    signal.setitimer(signal.ITIMER_REAL, request.seconds)
    try:
        reply = msgspec.msgpack.encode(loaders.parse(request.name, request.data, request.ocr_seconds))
        if len(reply) > MAX_TEXT_BYTES:
            raise DocumentError(f"it has more than {MAX_TEXT_BYTES // 10**6} MB of text; split it")
    except DocumentError as error:
        reply = msgspec.msgpack.encode(str(error))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return reply
