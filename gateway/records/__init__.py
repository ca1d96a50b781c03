"""What the gateway has done: one flat record of each request, from which its logs, metrics and ledger are made.

The code that works fills in `activities`: one for the request, which gathers those of its turn and its calls. Once they
have ended, the `recorder` hands them on in batches:

- to `requests`, which makes their lines for the `logs`;
- to `metrics`, which keeps `counters` with bounded `labels` and `histograms`, for `prometheus`;
- to the `ledger`.

Only `spans` are made while the work goes on, and only if `tracing` is on.
"""

from gateway.records.activities import ModelActivity, RequestActivity, ToolActivity, TurnActivity
from gateway.records.recorder import Recorder

__all__ = ["ModelActivity", "Recorder", "RequestActivity", "ToolActivity", "TurnActivity"]
