"""Checking a call's arguments: in place where that is certain to be quick, and otherwise in a process of its own.

A thread would not do, since the validator holds the interpreter's lock and cannot be stopped.
"""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import jsonschema_rs
import msgspec

from gateway.errors import ConfigError
from gateway.executor import validation
from gateway.executor.schema_cost import is_quick
from gateway.tools.process import Command, supervise
from gateway.toolspec import ToolError

CHECK_SECONDS = 5
"""Of the processor's time, for one check."""
_CHECK_MEMORY_MB = 1024
_CHECKS_AT_ONCE = 2
_VERDICT = msgspec.json.Decoder(validation.Verdict)


class Schema:
    def __init__(self, tool_name: str, parameters: Mapping[str, Any]) -> None:
        self._tool_name = tool_name
        self._slots = asyncio.Semaphore(_CHECKS_AT_ONCE)
        try:
            self._root = msgspec.to_builtins(dict(parameters))
            self._validator = validation.Validator(self._root)
        except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
            problem = str(error).partition("\n")[0]
            raise ConfigError(f"The parameters of the tool {tool_name!r} are not a JSON Schema: {problem}") from None

    def is_quick(self, arguments: dict[str, Any]) -> bool:
        return is_quick(self._root, arguments)

    def with_defaults(self, arguments: dict[str, Any], only: validation.Paths) -> Any:
        """As the tool will understand them."""
        return self._validator.with_defaults(arguments, self._root, only)

    def check(self, arguments: dict[str, Any], private: Collection[str] = ()) -> dict[str, Any]:
        """The arguments to run with. Raises `ToolError`, which tells the model what to mend.

        The error quotes nothing of the arguments that `private` names.
        """
        return self._accept(arguments, self._validator.check(arguments, private))

    async def check_apart(self, arguments: dict[str, Any], private: Collection[str] = ()) -> dict[str, Any]:
        """`check`, in a process of its own."""
        request = msgspec.json.encode([self._root, arguments, list(private)])
        command = Command.python(validation.__file__, str(CHECK_SECONDS))
        async with self._slots:
            outcome = await supervise(
                command, request, memory_mb=_CHECK_MEMORY_MB, max_output_bytes=2 * len(request) + 100_000
            )
        if outcome.status or outcome.stopped:
            raise ToolError(
                f"Checking the arguments of {self._tool_name} needs more than {CHECK_SECONDS} s or "
                f"{_CHECK_MEMORY_MB} MiB, so nothing ran. Send shorter or simpler ones."
            )
        return self._accept(arguments, _VERDICT.decode(outcome.stdout))

    def _accept(self, arguments: dict[str, Any], verdict: validation.Verdict) -> dict[str, Any]:
        if verdict.problem:
            raise ToolError(f"Invalid arguments for {self._tool_name}: {verdict.problem}")
        return arguments if verdict.converted is None else verdict.converted
