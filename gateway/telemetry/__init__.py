"""What the gateway is doing: the code that works reports `activities`, and observers make logs, metrics and spans."""

from gateway.telemetry.activities import (
    Activity,
    ModelActivity,
    Observer,
    RequestActivity,
    ToolActivity,
    TurnActivity,
)

__all__ = ["Activity", "ModelActivity", "Observer", "RequestActivity", "ToolActivity", "TurnActivity"]
