"""The process's logs: readable in a terminal, JSON elsewhere, and with the secrets masked in both."""

import logging
import os
import re
import select
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from gateway.common.redaction import Secrets
from gateway.errors import ConfigError
from gateway.records.activities import request_id

Line = dict[str, Any]
"""`time` in seconds since 1970, `level`, `logger`, `message`, and any other fields."""

_OURS = ("toolway", "gateway", "retrieval")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_BARE = re.compile(r"[\w./:@-]+")
_COLOURS = {"debug": "2", "info": "32", "warning": "33", "error": "31", "critical": "31"}
_encode = msgspec.json.Encoder().encode


class LogOutput(logging.Handler):
    """Writes to standard error."""

    def __init__(self, secrets: Secrets, as_json: bool) -> None:
        super().__init__()
        self._secrets = secrets
        self._render = _as_json if as_json else self._as_text
        self._coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = {"time": record.created, "level": record.levelname.lower(), "logger": record.name}
            line["message"] = _encodable(record.getMessage())
            if identifier := request_id.get():
                line["request_id"] = identifier
            if record.exc_info:
                line["exception"] = _encodable(logging.Formatter().formatException(record.exc_info))
            self.write([line])
        except Exception:
            self.handleError(record)

    def write(self, lines: list[Line]) -> None:
        """Many at once save a log record and a system call each.

        Workers share one pipe, which keeps a write whole only up to `PIPE_BUF`.
        """
        assert self.lock
        with self.lock, suppress(OSError, ValueError):  # nobody is reading any more
            block = ""
            for text in map(self._render, lines):
                if len(block) + len(text) > select.PIPE_BUF:
                    self._send(block)
                    block = ""
                block += text
            self._send(block)

    def _send(self, block: str) -> None:
        if block:
            sys.stderr.write(self._secrets.redact(block))
            sys.stderr.flush()

    def _as_text(self, line: Line) -> str:
        """Only a real line begins in the first column, and no text can move the cursor."""
        clock = time.strftime("%H:%M:%S", time.localtime(line.pop("time")))
        level = line.pop("level")
        del line["logger"]
        message = line.pop("message")
        exception = line.pop("exception", None)
        fields = " ".join(f"{name}={_quoted(value)}" for name, value in line.items())
        label = self._paint(f"{level.upper():7}", _COLOURS.get(level, "0"))
        parts = [self._paint(clock, "2"), label, self._tame(message)]
        if fields:
            parts.append(self._paint(self._tame(fields), "2"))
        return " ".join(parts) + (self._tame(f"\n{exception}") if exception else "") + "\n"

    def _tame(self, text: str) -> str:
        return _escaped(self._secrets.redact(text)).replace("\n", "\n    | ")

    def _paint(self, text: str, colour: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._coloured else text


def set_up(secrets: Secrets, level: int = logging.INFO) -> None:
    """Send logs to standard error. A level below DEBUG adds the libraries' INFO. A second call replaces the first."""
    style = os.environ.get("TOOLWAY_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if style not in ("text", "json"):
        raise ConfigError(f"TOOLWAY_LOG_FORMAT must be text or json, not {style!r}.")
    libraries = logging.INFO if level < logging.DEBUG else logging.WARNING
    logging.basicConfig(level=libraries, handlers=[LogOutput(secrets, style == "json")], force=True)
    for name in _OURS:
        logging.getLogger(name).setLevel(max(level, 1))  # 0 would mean the root's level


def output() -> LogOutput | None:
    """What `set_up` installed. None where a host program looks after the logs."""
    handlers = logging.root.handlers
    return handlers[0] if len(handlers) == 1 and isinstance(handlers[0], LogOutput) else None


def _as_json(line: Line) -> str:
    line["time"] = datetime.fromtimestamp(line["time"], UTC)
    text = _encode(line).decode()
    return f"{text if text.isascii() else _escaped(text)}\n"


def _escaped(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _quoted(value: Any) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else _encode(value).decode()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
