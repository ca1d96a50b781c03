"""The life of a request that the gateway has a part in. Five things make it up.

- A `Turn` is what was asked, and by whom. `admission` settles it. Its permissions are checked again at each call.
- A `Run` is that turn under way. It has a bill, and a place in a `history`: a path of messages on a tape.
- Its `Log` is the events that happen in it. Committing it, through its `writer`, is how a run is stored.
- The `loop` folds those events into a state, and says what to do next. It does no I/O.
- A mode does it: `auto` asks the model and runs its `calls` until there is an answer, and `standard` asks it once.

A tape is a stored tree of messages: a session's, or a chain, for responses that have no session. A draft is the run's
path on it, with what is not yet stored. Hidden steps are the calls and results that the client is not sent.

A call that needs an approver waits with its request open. One that needs the user's confirmation ends the turn, and the
next begins with it: see `confirmations`. For either, a background run is put down: stored until the answer wakes it.

To see how a turn works, read `responder`, `run`, `auto`, `loop` and `log`, in that order.

The rest is read from the stored run (`records`): stored `responses` or a `relayed_copy` of one, the answer to
`repeats`, and the hidden steps that a follow-up gets back. Responses share the `transcripts` that a client resends. A
`background` run is the same run, which a `worker` reads back from its log and its `task`, and which anybody may be
`following`.

A `responder` takes a turn for an HTTP client, and an `agent` for a Python program. Both pass the `gate`. A `direct`
call of a tool, `counting` tokens and editing `conversations` take no turn. Nor does a request to which the gateway adds
nothing, and of which it keeps nothing: see `gateway.relay`.
"""

from gateway.runs.agent import Agent, AgentResult
from gateway.runs.engine import Engine

__all__ = ["Agent", "AgentResult", "Engine"]
