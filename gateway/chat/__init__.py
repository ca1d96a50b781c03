"""One turn of a chat.

A request becomes a `Turn`. In standard mode it goes through the `relay`. In auto mode the `loop` asks the model
(`step`), runs its calls (`batch`) and yields `events`, which `completion` renders as JSON or as a stream, and which
`agent` hands to a Python program. Both modes keep a `conversation`, fitted to the model's `window`. `serving` chooses
between them, and honours the Idempotency-Key.
"""

from gateway.chat.agent import Agent, AgentResult
from gateway.chat.serving import answer
from gateway.chat.sink import Sink
from gateway.chat.turn import Engine, Turn

__all__ = ["Agent", "AgentResult", "Engine", "Sink", "Turn", "answer"]
