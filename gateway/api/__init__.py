"""The HTTP routes. Each parses, calls one thing and answers.

A request passes the `front` (its id, the checks on where it comes from, CORS), then Litestar, which hands the route
an `ApiRequest`. Work that takes a while answers through an `Exchange`, which notices when the client leaves.
Chat completions skip Litestar, for speed: `front` hands them straight to `chat.serve_directly`.
"""
