"""Keeps e-mail addresses from the model's provider, whether a customer typed them or a tool returned them."""

import re
from typing import Any

from gateway import ModelRequest, Plugin

ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+")


class MaskAddresses(Plugin):
    def before_model(self, request: ModelRequest) -> None:
        request.messages = masked(request.messages)


def masked(value: Any) -> Any:
    if isinstance(value, list):
        return [masked(each) for each in value]
    if isinstance(value, dict):
        return {name: masked(each) for name, each in value.items()}
    if isinstance(value, str) and "@" in value:
        return ADDRESS.sub("[e-mail address]", value)
    return value
