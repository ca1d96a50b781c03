"""`LocalModel`: the gateway's handle on the processes that fetch and serve the model."""

import asyncio
import importlib.util
import json
import os
import secrets
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gateway.errors import ConfigError

REQUIRED_MODULES = ("gguf", "huggingface_hub", "numpy", "xllamacpp")
FILE_NAME = "smollm2-360m-instruct-q8_0.v1.gguf"
"""The version rises whenever the conversion, or the weights that it starts from, change."""


class LocalModel:
    """An OpenAI-compatible server on loopback. Its address and key are known before it starts."""

    name = "smollm2-360m-instruct"
    context_tokens = 4096

    def __init__(self) -> None:
        if missing := [name for name in REQUIRED_MODULES if importlib.util.find_spec(name) is None]:
            raise ConfigError(
                f"The local model needs the `local` extra ({', '.join(missing)} is not installed). "
                'In a clone of Toolway, run: pip install ".[local]"'
            )
        self._file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolway" / FILE_NAME
        self._reservation = socket.socket()  # keeps the port ours during the download
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self._child: asyncio.subprocess.Process | None = None
        self.base_url = f"http://127.0.0.1:{self._port}/v1"
        self.api_key = secrets.token_urlsafe(32)

    async def start(self) -> None:
        """Return once the model answers. The first start on a machine downloads and converts it."""
        try:
            if not os.path.exists(self._file):  # noqa: ASYNC240, PTH110 - unlike Path.exists, it never raises
                await self._fetch()
            self._reservation.close()
            await self._serve()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._reservation.close()
        await self._end_child()

    async def _fetch(self) -> None:
        if cause := await self._run_child("fetch", stderr=None):  # the progress bar goes to our terminal
            raise ConfigError(
                f"The local model could not be downloaded and converted into {self._file.parent}: {cause}\n"
                "It needs huggingface.co and 1.2 GB of disk, once. To use a provider instead, set LLM_BASE_URL."
            )
        await self._end_child()

    async def _serve(self) -> None:
        settings = {"name": self.name, "context_tokens": self.context_tokens, "port": self._port, "key": self.api_key}
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            if cause := await self._run_child("serve", stderr=log, **settings):
                log.seek(0)
                raise ConfigError(
                    f"The local model did not start: {cause}\n{log.read()[-1000:]}"
                    f"If {self._file} is damaged, delete it, and it will be made again."
                )

    async def _run_child(self, job: str, stderr: IO[str] | None, **settings: Any) -> str:
        """Start a job, and wait until it is done or is serving. Gives the cause of a failure, else nothing."""
        child = self._child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "gateway.upstream.local.child", job),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C is for the gateway, which may have requests to finish first
        )
        assert child.stdin
        assert child.stdout
        child.stdin.write(json.dumps({"file": str(self._file), **settings}).encode() + b"\n")  # unseen by `ps`
        report = await child.stdout.readline()
        return str(json.loads(report)) if report else f"its process ended with status {await child.wait()}"

    async def _end_child(self) -> None:
        child = self._child
        self._child = None
        if child is not None:
            with suppress(ProcessLookupError):
                child.kill()  # it holds nothing that needs saving
            await child.wait()
