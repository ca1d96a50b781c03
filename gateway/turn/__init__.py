"""What the model is sent in a turn.

A `turn` says who asks what. A `window` fits its `conversation` to the model, with a `summary` of older messages, for
each `step`. The `toolset` is what the model is offered, `builtins` included, and `files` tells it of the user's.
The client sees one `visible` reply, with its `citations`. `notes` outlive a turn, and keep the `reasoning` that a
client has no place for. `pinned` is what a restricted token may send. `confirmation` has the words of a question to
the user.
"""

from gateway.turn.turn import Turn

__all__ = ["Turn"]
