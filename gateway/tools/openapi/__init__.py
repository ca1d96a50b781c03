"""The operations of OpenAPI documents, as tools.

`source` loads the `document` of each `api` with its `neighbours`, and makes a `tool` of each `operation`, whose
`inputs` become one schema. One of `swagger` 2.0 is converted first. For a call, `request` puts the arguments where the
operation wants them, in the `styles` that it names.
"""

from gateway.tools.openapi.settings import OpenApiSettings
from gateway.tools.openapi.source import Api

__all__ = ["Api", "OpenApiSettings"]
