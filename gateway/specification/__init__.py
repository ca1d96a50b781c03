"""The API's OpenAPI document, and the page that shows it.

`document` reads it off the routes: their docstrings, parameters, `body=` and return types. `details` adds what a
signature cannot say, and `additions` has what we add to the vendors' APIs, whose own fields are left out. None is
imported before somebody asks for it. `python -m gateway.specification` writes openapi/openapi.json.
"""
