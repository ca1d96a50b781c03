"""`tools`, as the code sees it. Both sandboxes' launchers load this as text, so it imports nothing of Toolway's."""

import itertools
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any

_MAX_CALL_BYTES = 8 * 1024 * 1024
_SENT_AHEAD = 16  # with more, both ends could be writing and neither reading


class ToolError(RuntimeError):
    pass


class Tools:
    """Threads may share it. Whichever of them is reading keeps the answers of the others for them."""

    ToolError = ToolError

    def __init__(self, descriptor: int) -> None:
        self._incoming = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._outgoing = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._ids = itertools.count()
        self._writing = threading.Lock()
        self._news = threading.Condition()
        self._is_being_read = False
        self._answers: dict[int, dict[str, Any]] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*unnamed: Any, **arguments: Any) -> Any:
            if unnamed:
                raise TypeError(f"tools.{name} takes its arguments by name")
            return self.call(name, arguments)

        return call

    def call(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        return self.gather([(name, arguments)])[0]

    def gather(self, calls: Iterable[tuple[str, dict[str, Any] | None]]) -> list[Any]:
        """Make the calls side by side. If any fails, its error is raised once they have all ended."""
        lines = [self._line(name, arguments) for name, arguments in calls]
        answers = []
        for index, (_, _, line) in enumerate(lines):
            if index >= _SENT_AHEAD:
                answers.append(self._answer_to(lines[index - _SENT_AHEAD][0]))
            with self._writing:
                self._outgoing.write(line)
                self._outgoing.flush()
        answers += [self._answer_to(call_id) for call_id, _, _ in lines[len(answers) :]]
        for (_, name, _), answer in zip(lines, answers, strict=True):
            if "error" in answer:
                raise ToolError(f"{name}: {answer['error']}")
        return [answer["data"] for answer in answers]

    def _line(self, name: str, arguments: dict[str, Any] | None) -> tuple[int, str, bytes]:
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise TypeError("a call is a tool's name, and a dict of its arguments")
        call_id = next(self._ids)
        call = {"id": call_id, "name": name, "arguments": arguments or {}}
        line = json.dumps(call, default=_plain, allow_nan=False, ensure_ascii=False).encode(errors="replace")
        if len(line) >= _MAX_CALL_BYTES:
            raise ToolError(f"{name}: the arguments are over {_MAX_CALL_BYTES:,} bytes")
        return call_id, name, line + b"\n"

    def _answer_to(self, call_id: int) -> dict[str, Any]:
        while True:
            with self._news:
                self._news.wait_for(lambda: call_id in self._answers or not self._is_being_read)
                if call_id in self._answers:
                    return self._answers.pop(call_id)
                self._is_being_read = True
            try:
                line = self._incoming.readline()
                if not line:
                    raise ToolError("the gateway takes no more calls from this code")
                answer = json.loads(line)
                self._answers[answer["id"]] = answer
            finally:
                with self._news:
                    self._is_being_read = False
                    self._news.notify_all()


def _plain(value: Any) -> Any:
    """For numpy's numbers, sets, dates and the like."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return list(value) if isinstance(value, set | frozenset | range) else str(value)
