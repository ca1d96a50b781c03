"""The words that every layer shares, whatever API a client or a provider speaks. Nothing here does I/O.

A client's request is an `ask`, with its `options`, read with `decoding`. What a model is sent is a `prompt`, whose
`messages` form a `transcript` that any model accepts. What it sends back is a `reply`, with its `calls` and the
`state` that only its own provider can read. `tokens` estimates and adds up usage, and `encoding` writes JSON.

Messages, tools and fields have the shapes and names of Chat Completions, since that is what tapes hold.
"""
