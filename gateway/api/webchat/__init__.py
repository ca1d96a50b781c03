"""`<toolway-chat>`: its scripts, and the view of a session that they draw.

The element sends its messages to the Responses API, like any client. All that it shows comes from one stream of
`turns`, so a reload, a second tab and a turn that began elsewhere need no code of their own.

`history` reads the finished turns off the tape, `live` folds a background run's events into the last one, and `stream`
joins the two. A `viewer` decides how much of them the caller sees. `pictures` serves an image as its turn had it, and
`assets` the files in `static/`.
"""
