"""Telling the operator's services of events, as Standard Webhooks (standardwebhooks.com) with OpenAI's body."""

import base64
import hashlib
import hmac
import logging
import random
import ssl
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.common.retry_after import retry_after
from gateway.config import WebhookSettings
from gateway.core.encoding import json_text
from gateway.jobs.queue import Job, Queue
from gateway.records.metrics import Metrics
from gateway.session.records import new_uid
from gateway.store import Record

log = logging.getLogger("toolway")

RETRY_SECONDS = (1, 5, 30, 300, 1800, 7200, 21600, 86400)
KIND = "webhook"
_WORKERS = 8


class Delivery(Struct):
    event_id: str
    payload: str
    tries: int = 0


class _Failure(Struct):
    problem: str
    """As the rest of a sentence."""
    is_final: bool = False
    retry_after: float | None = None


class Webhooks:
    def __init__(self, settings: Sequence[WebhookSettings], queue: Queue, metrics: Metrics | None = None) -> None:
        self._metrics = metrics
        self._clock = queue.clock
        self._by_digest = {_digest(each.url): each for each in settings}  # a URL may hold a secret, so none is stored
        if settings:
            queue.handle(KIND, self._deliver, _WORKERS)

    def jobs(self, home: str, kind: str, subject: str, data: Any) -> list[Record]:
        """Store these to send an event. The same `kind` and `subject` always give the same event id."""
        if not self._by_digest:
            return []
        event_id = f"evt_{_digest(f'{kind} {subject}')}"
        event = {"id": event_id, "object": "event", "type": kind, "created_at": int(time.time()), "data": data}
        body = _body(Delivery(event_id, json_text(event)))
        return [
            Job(home=home, kind=KIND, subject=f"{event_id}:{receiver}", party=receiver, body=body).record()
            for receiver in self._by_digest
        ]

    async def _deliver(self, job: Job) -> Record | None:
        delivery = msgspec.json.decode(job.body, type=Delivery)
        receiver = self._by_digest.get(job.party)
        if receiver:
            failure = await _post(receiver.url, delivery.payload, _signed(delivery, receiver.signing_key()))
        else:  # during a deploy, another replica may have it
            failure = _Failure("is not in this replica's configuration")
        if failure is None:
            return None
        problem = failure.problem
        is_last_try = failure.is_final or delivery.tries >= len(RETRY_SECONDS)
        if self._metrics:
            self._metrics.count_failed_webhook(is_last_try)
        if is_last_try:
            log.error("A webhook %s. That was the last try for %s.", problem, delivery.event_id)
            return None
        delay = RETRY_SECONDS[delivery.tries] * random.uniform(1, 1.1)  # so that many events do not return together
        delay = max(delay, min(failure.retry_after or 0, RETRY_SECONDS[-1]))
        log.warning("A webhook %s. It gets %s again in %d s.", problem, delivery.event_id, delay)
        delivery.tries += 1
        return msgspec.structs.replace(job, body=_body(delivery), nonce=new_uid()).record(self._clock.now() + delay)


def user_in(job: Job) -> tuple[str, str] | None:
    """The key and the user that a delivery tells of, if it names any."""
    data = msgspec.json.decode(msgspec.json.decode(job.body, type=Delivery).payload)["data"]
    return (data.get("key"), data["user"]) if data.get("user") else None


def _body(delivery: Delivery) -> Raw:
    return Raw(msgspec.json.encode(delivery))


async def _post(url: str, payload: str, headers: dict[str, str]) -> _Failure | None:
    """The reply's body is not read."""
    import httpx

    headers = {"content-type": "application/json", **headers}
    try:
        async with httpx.AsyncClient(timeout=15, verify=_tls()) as client:  # noqa: SIM117
            async with client.stream("POST", url, content=payload, headers=headers) as reply:
                if reply.is_success:
                    return None
                return _Failure(f"answered {reply.status_code}", reply.status_code == 410, retry_after(reply.headers))
    except httpx.HTTPError as error:
        return _Failure(f"could not be reached ({type(error).__name__})")


@cache
def _tls() -> ssl.SSLContext:
    """Reading the trusted certificates holds up every request, so it is done once."""
    import httpx

    return httpx.create_ssl_context()


def _signed(delivery: Delivery, key: bytes) -> dict[str, str]:
    now = str(int(time.time()))
    signature = hmac.digest(key, f"{delivery.event_id}.{now}.{delivery.payload}".encode(), "sha256")
    return {
        "webhook-id": delivery.event_id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
