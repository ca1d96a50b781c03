"""A log line for each request, and at DEBUG for each model call and tool call. None holds a message's text."""

import logging

from gateway.common.redaction import Secrets
from gateway.records import logs
from gateway.records.activities import POLLED, Activity, ModelActivity, RequestActivity, ToolActivity

Ended = tuple[Activity, RequestActivity]
"""An activity, and the request that it is or is part of."""

log = logging.getLogger("toolway.requests")

_LONGEST = 200
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO}
_NO_FIELDS = ("time", "level", "logger", "message")


class RequestLog:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def write(self, ended: list[Ended]) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        is_verbose = log.isEnabledFor(logging.DEBUG)
        lines = []
        for activity, request in ended:
            if activity is request:
                is_routine = request.method == "GET" and request.status < 400 and request.route.startswith(POLLED)
                if is_verbose or not is_routine:
                    lines.append(self._request_line(request, "debug" if is_routine else "info"))
            elif is_verbose and isinstance(activity, ModelActivity):
                lines.append(self._model_line(activity, request))
            elif is_verbose and isinstance(activity, ToolActivity):
                fields = {"tool": activity.tool, "success": activity.success, "cached": activity.cached}
                lines.append(self._line("debug", "Tool call", activity, request, fields))
        if output := logs.output():
            output.write(lines)
        else:
            for line in lines:
                self._tell_host(line)

    def _request_line(self, request: RequestActivity, level: str) -> logs.Line:
        fields: logs.Line = {"status": request.status}
        if request.key:
            fields["key"] = request.key
        if turn := request.turn:
            fields["model"] = turn.model
            fields["mode"] = turn.mode
            if turn.session_id:
                fields["session_id"] = turn.session_id
            if call := turn.last_call:
                fields["upstream"] = call.upstream
                fields["response_model"] = call.response_model or call.model
            if turn.usage:
                fields["input_tokens"] = turn.usage["prompt_tokens"]
                fields["output_tokens"] = turn.usage["completion_tokens"]
        message = f"{request.method} {request.route or '(no route)'} {request.status}"
        return self._line(level, message, request, request, fields)

    def _model_line(self, call: ModelActivity, request: RequestActivity) -> logs.Line:
        fields: logs.Line = {"upstream": call.upstream, "model": call.model}
        if call.response_model:
            fields["response_model"] = call.response_model
        if call.first_output is not None:
            fields["first_token_ms"] = round(call.first_output * 1000, 1)
        if call.usage:
            fields["input_tokens"] = call.usage["prompt_tokens"]
            fields["output_tokens"] = call.usage["completion_tokens"]
        return self._line("debug", "Model call", call, request, fields)

    def _line(
        self, level: str, message: str, activity: Activity, request: RequestActivity, fields: logs.Line
    ) -> logs.Line:
        fields["duration_ms"] = int(activity.seconds * 10_000) / 10
        if activity.error:
            fields["error"] = activity.error
        if request.id:
            fields["request_id"] = request.id
        for name in ("model", "response_model", "error"):
            if len(fields.get(name, "")) > _LONGEST:  # masked first, since half of a secret would not be recognised
                fields[name] = self._secrets.redact(fields[name])[:_LONGEST]
        ended = request.began + activity.started - request.started + activity.seconds
        if isinstance(activity, ToolActivity):
            ended -= activity.seconds_before
        return {"time": ended, "level": level, "logger": log.name, "message": message, **fields}

    def _tell_host(self, line: logs.Line) -> None:
        """As an ordinary record, for a program that looks after its own logs."""
        fields = self._secrets.redact_data({name: value for name, value in line.items() if name not in _NO_FIELDS})
        log.log(_LEVELS[line["level"]], "%s %r", line["message"], fields, extra={"toolway": fields})
