"""What the gateway is doing: the code that works reports `activities`, and observers make logs, metrics and spans.

`metrics` keeps `counters` of them, with bounded `labels` and `histograms` of their durations, for `prometheus`.
`requests` makes their lines for the `logs`. `tracing` decides whether they become `spans`.
"""

from gateway.records.activities import (
    Activity,
    DecisionActivity,
    ModelActivity,
    Observer,
    RequestActivity,
    ToolActivity,
    TurnActivity,
)

__all__ = [
    "Activity",
    "DecisionActivity",
    "ModelActivity",
    "Observer",
    "RequestActivity",
    "ToolActivity",
    "TurnActivity",
]
