"""What providers of the Responses API refuse, and what they take instead."""

from gateway.core.messages import SYSTEM_ROLES
from gateway.core.transcript import as_reminder
from gateway.dialects import tool_images
from gateway.dialects.cures import Body, Cure, Remedy, without
from gateway.dialects.parts import text_in
from gateway.dialects.responses.request import ENCRYPTED_REASONING, without_reasoning
from gateway.dialects.roles import REFUSED_ROLE
from gateway.dialects.tool_schemas import REFUSED_SCHEMA


def _without_earlier_reasoning(body: Body) -> Body:
    return body | {"input": without_reasoning(body["input"])}


def _without_any_reasoning(body: Body) -> Body:
    others = [name for name in body.get("include", ()) if name != ENCRYPTED_REASONING]
    return without(_without_earlier_reasoning(body), "include") | ({"include": others} if others else {})


def _with_reminders(body: Body) -> Body:
    items = body["input"][:1]
    for item in body["input"][1:]:
        if item.get("role") in SYSTEM_ROLES:
            item = item | as_reminder({"content": text_in(item)})
        items.append(item)
    return body | {"input": items}


REMEDIES = [
    *tool_images.RESPONSES_REMEDIES,
    REFUSED_SCHEMA,
    Remedy(  # a strict chat template behind this API
        r"system message.{0,40}(beginning|first)|unexpected (message )?role|roles must alternate",
        Cure("sending later instructions as the user's", _with_reminders),
    ),
    REFUSED_ROLE,
    Remedy(
        r"encrypted content is not supported|(unsupported|unknown) parameter: .?include",
        Cure("asking for no encrypted reasoning", _without_any_reasoning),
    ),
    Remedy(
        r"invalid_encrypted_content|encrypted content.{0,200}could not be|created under a different"
        r"|provided without its required|item with id .?rs_",
        Cure("leaving out earlier reasoning", _without_earlier_reasoning, lasting=False, drops_reasoning=True),
    ),
]
