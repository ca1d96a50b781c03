"""Requests for which the gateway runs no tools.

A request is `relayed` as the client's own bytes where the upstream speaks its API. `passthrough` relays the other paths.
"""
