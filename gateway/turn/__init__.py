"""One turn of a chat.

A `turn` says who asks what. `placing` lays its messages onto a tape, and makes them a `conversation`. A `window` fits
that to the model, with a `summary` of older messages.
 In auto mode the `loop` takes a `step` with the model, runs its calls as a `batch`, and goes round again.
The `toolset` is what the model is offered, `builtins` included. The client sees one `visible` reply, and calls of its
own tools come with a `handoff`. `notes` outlive a turn, as do the `places` of its files. `pinned` is what a restricted
token may send.
"""

from gateway.turn.turn import Turn

__all__ = ["Turn"]
