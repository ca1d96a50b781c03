"""Turns that outlive their connection.

`runs` takes one in: its messages go on the tape, its `plan` into the store, and a job into the queue. A `worker` on any
replica takes it as far as it can, and writes what happens to its `journal`. Anybody may be `following` that.
`restores` keeps a turn from going on in a store that has been put back from a backup.
"""

from gateway.runs.background.runs import BackgroundRuns, fail_unfinished

__all__ = ["BackgroundRuns", "fail_unfinished"]
