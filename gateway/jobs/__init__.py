"""Work that waits in the store until some replica does it: the `queue`, and the `webhooks` that are sent through it."""

from gateway.jobs.queue import Job, Queue
from gateway.jobs.webhooks import Webhooks

__all__ = ["Job", "Queue", "Webhooks"]
