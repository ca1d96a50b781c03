"""Many providers know no `developer` role. They get `system`."""

from typing import Any

import msgspec

from gateway.dialects.cures import Body, Cure, Remedy


def _as_system(body: Body) -> Body:
    name = "messages" if "messages" in body else "input"
    given = body.get(name)
    messages = msgspec.json.decode(given) if isinstance(given, msgspec.Raw) else given
    if not isinstance(messages, list) or not any(map(_is_the_developers, messages)):
        return body
    return body | {name: [each | {"role": "system"} if _is_the_developers(each) else each for each in messages]}


def _is_the_developers(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "developer"


DEVELOPER_AS_SYSTEM = Cure("sending developer messages as system", _as_system, on_relay=True)
REFUSED_ROLE = Remedy(
    r"role.{0,60}\bdeveloper\b|\bdeveloper\b.{0,60}(role|not one of)|(unexpected|invalid|incorrect) (message )?role",
    DEVELOPER_AS_SYSTEM,
)
