"""One try at one upstream: what is sent, how the reply is read, and what it cost."""

from abc import ABC, abstractmethod

from msgspec import Struct

from gateway.core.tokens import Usage
from gateway.dialects.costs import Receipt
from gateway.errors import UpstreamError
from gateway.records import ModelActivity
from gateway.upstream.client import Request
from gateway.upstream.response import UpstreamResponse


class Outcome(Struct):
    """What is known of a reply once it has ended, however it did."""

    id: str | None
    model: str | None
    usage: Usage | None
    """As the provider reported it."""
    receipt: Receipt
    finished: bool
    finish_reason: str | None = None
    failure: UpstreamError | None = None
    """An error inside a reply that was passed on all the same."""


class Attempt(ABC):
    request: Request
    prompt_tokens = 0
    """Our estimate of a conversation, from which we learn how the model counts. 0 where there is none."""
    is_free = False
    """No model works for it, so it needs no price, and holds nothing of a budget."""
    reached_client = False
    """Some of the reply has gone out, so there can be no other try."""

    @abstractmethod
    async def read(self, response: UpstreamResponse, activity: ModelActivity) -> None: ...

    @abstractmethod
    def outcome(self) -> Outcome: ...

    @abstractmethod
    def has_output(self) -> bool:
        """Whether the model has written anything. A try that fails before that is free."""

    @abstractmethod
    def estimate(self) -> tuple[int, int] | None:
        """The tokens of the prompt and of the output so far. None for a request that is not charged by tokens."""
