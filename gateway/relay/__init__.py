"""Requests to which the gateway adds nothing.

A `relay` sends a request up in its client's own API, and each try's reply is `relayed` as the provider's own bytes.
`passthrough` does the same for the other paths.
"""
