"""Having a tool's result in the cache before the model asks for it.

A user's message and each finished call are *sightings*. When a tool is called, its arguments are looked for in the
sightings before it, and where they stood becomes a *pattern*. From then on each new sighting gives *guesses*, and those
of a kind that is often right are made, through the executor and as the same caller.

| file | job |
|---|---|
| `places` | Where a value stands, said without the value |
| `patterns` | Finding a call's pattern, and a pattern's guesses |
| `learner` | The score of each pattern |
| `sightings` | Reading a conversation for those |
| `pacing` | How many prefetches a source gets at once, and when it gets none |
| `prefetcher` | Putting them together, making the calls, and keeping what was learnt |

`runs/early.py` uses the same way to start a call that the model has written, while the rest of its reply streams.
"""

from gateway.prefetch.prefetcher import Foreseen, Prefetcher

__all__ = ["Foreseen", "Prefetcher"]
