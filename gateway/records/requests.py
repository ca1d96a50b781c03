"""A log line for each request, and at DEBUG for each model call and tool call. None holds a message's text."""

import logging
import time

from gateway.common.redaction import Secrets
from gateway.core.tokens import Usage
from gateway.records import logs
from gateway.records.activities import (
    Activity,
    ModelActivity,
    Observer,
    RequestActivity,
    ToolActivity,
    polls,
    request_id,
)

log = logging.getLogger("toolway.requests")

_LONGEST = 200


class RequestLog(Observer):
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def ended(self, activity: Activity) -> None:
        if isinstance(activity, RequestActivity):
            routine = polls(activity.method, activity.route) and activity.status < 400
            level = logging.DEBUG if routine else logging.INFO
            if log.isEnabledFor(level):
                message = f"{activity.method} {activity.route or '(no route)'} {activity.status}"
                self._write(level, message, activity, self._request(activity))
        elif log.isEnabledFor(logging.DEBUG):
            if isinstance(activity, ModelActivity):
                self._write(logging.DEBUG, "Model call", activity, self._model(activity))
            elif isinstance(activity, ToolActivity):
                fields = {"tool": activity.tool, "success": activity.success, "cached": activity.cached}
                self._write(logging.DEBUG, "Tool call", activity, fields)

    def close(self) -> None:
        if output := logs.output():
            output.flush()

    def _request(self, request: RequestActivity) -> logs.Line:
        fields: logs.Line = {"status": request.status}
        if request.key:
            fields["key"] = request.key
        if turn := request.turn:
            fields["model"], fields["mode"] = self._clip(turn.model), turn.mode
            if turn.session_id:
                fields["session_id"] = turn.session_id
            if call := turn.last_call:
                fields["upstream"] = call.upstream
                fields["response_model"] = self._clip(call.response_model or call.model)
            _add_usage(fields, turn.usage)
        return fields

    def _model(self, call: ModelActivity) -> logs.Line:
        fields: logs.Line = {"upstream": call.upstream, "model": self._clip(call.model)}
        if call.response_model:
            fields["response_model"] = self._clip(call.response_model)
        if call.first_output is not None:
            fields["first_token_ms"] = round(call.first_output * 1000, 1)
        _add_usage(fields, call.usage)
        return fields

    def _write(self, level: int, message: str, activity: Activity, fields: logs.Line) -> None:
        fields["duration_ms"] = int(activity.seconds * 10_000) / 10
        if activity.error:
            fields["error"] = self._clip(activity.error)
        if identifier := request_id.get():
            fields["request_id"] = identifier
        if output := logs.output():
            name = "info" if level == logging.INFO else "debug"
            output.hold({"time": time.time(), "level": name, "logger": log.name, "message": message, **fields})
        else:
            fields = self._secrets.redact_data(fields)
            log.log(level, "%s %r", message, fields, extra={"toolway": fields})

    def _clip(self, text: str) -> str:
        """A secret is masked first, since half of one would not be recognised."""
        return text if len(text) <= _LONGEST else self._secrets.redact(text)[:_LONGEST]


def _add_usage(fields: logs.Line, usage: Usage | None) -> None:
    if usage:
        fields["input_tokens"], fields["output_tokens"] = usage["prompt_tokens"], usage["completion_tokens"]
