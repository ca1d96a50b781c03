"""`select`: the fields of a result that the model reads."""

from typing import Any

from gateway.formatters.text import as_structure

_DOES_NOT_FIT = "The call succeeded, but its result cannot be shown: the tool's `select` setting does not fit it."


class Selection:
    def __init__(self, expression: str) -> None:
        """Raises `ValueError` for what is not JMESPath."""
        import jmespath
        from jmespath.functions import Functions

        try:
            self._compiled = jmespath.compile(expression)
        except jmespath.exceptions.JMESPathError as error:
            raise ValueError(str(error).partition("\n")[0].rstrip(":")) from None
        if unknown := _functions_in(self._compiled.parsed) - Functions.FUNCTION_TABLE.keys():
            raise ValueError(f"there is no function {min(unknown)}()")

    def of(self, data: Any) -> Any:
        """Text that is not JSON has no fields, and stays whole."""
        data = as_structure(data)
        if isinstance(data, str):
            return data
        try:
            return self._compiled.search(data)
        except (ValueError, TypeError):  # their messages quote the data, which may be what was not to be shown
            return _DOES_NOT_FIT


def _functions_in(node: Any) -> set[str]:
    if not isinstance(node, dict):
        return set()
    names = {name for child in node["children"] for name in _functions_in(child)}
    if node["type"] == "function_expression":
        names.add(node["value"])
    return names
