"""The API's OpenAPI document, and the page that shows it.

`document` reads it off the routes: their docstrings, parameters, `body=` and return types. `details` adds what a
signature cannot say, and `chat` has OpenAI's wire types, which the gateway itself leaves as bytes. None of it is
imported before somebody asks for it. `python -m gateway.specification` writes openapi/openapi.json.
"""
