"""The `http_request` tool: its settings, the rules on hosts and addresses, the guarded connection, and page text.

For each request and each redirect, the host is matched against `allow_hosts`, its name is resolved once, and the
connection goes to an address that was checked. This stops:

- Hosts that are not listed, and schemes other than HTTP and HTTPS.
- Addresses that are not public, such as loopback, private ones and cloud metadata services, also when wrapped in IPv6.
  To allow one, list the address or its network. Neither `*` nor a name other than `localhost` will do, so DNS rebinding
  gains nothing.
- Credentials from going to any but their exact scheme, host and port. At a redirect to another origin, the model's own
  headers are dropped too, but for `Accept` and `Content-Type`.
- Setting `Host` or a method-override header, or using a method outside `methods`.
- Replies that are endless or inflate. `max_bytes` counts after decompression.

It does not stop:

- Data from leaving for a listed host, in a URL or a body. With `*`, that is any host, even with only GET allowed.
- The model from doing all that a host's credentials allow, for any caller. Give it the narrowest token.
- A listed host that fetches other URLs on request, or that echoes a credential in another encoding.
- Requests to internal services that have public addresses.
"""

from gateway.tools.http_request.settings import HttpRequestSettings
from gateway.tools.http_request.tool import HttpRequest

__all__ = ["HttpRequest", "HttpRequestSettings"]
