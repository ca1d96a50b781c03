"""The `web_search` tool: public search engines through ddgs, or a SearXNG server."""

from typing import Annotated, Literal

import msgspec


class WebSearchSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The options of `tools.web_search`."""

    searxng_url: Annotated[str, msgspec.Meta(pattern="^https?://")] | None = None
    """A SearXNG server with the `json` format enabled. Without one, ddgs asks the public engines."""
    max_results: Annotated[int, msgspec.Meta(ge=1, le=50)] = 8
    """How many results a search returns."""
    region: Annotated[str, msgspec.Meta(pattern="^[a-z]{2}-[a-z]{2}$")] | None = None
    """Country and language, such as `de-de` or `cn-zh`. By default `us-en` for ddgs, and the server's for SearXNG."""
    safe_search: Literal["none", "moderate", "strict"] = "moderate"
    """How much adult content the engines are asked to leave out."""
