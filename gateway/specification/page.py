"""The document as one HTML page, with no script, that loads nothing."""

from functools import cache
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from gateway.core.encoding import json_text
from gateway.specification.document import describe
from gateway.specification.schemas import Json

_LIMITS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "minLength": "length at least {}",
    "maxLength": "length at most {}",
    "minItems": "items: at least {}",
    "maxItems": "items: at most {}",
}


@cache
def render(root: str) -> str:
    """`root` leads from the page to the top of the gateway's paths."""
    document = describe()
    markdown = MarkdownIt("js-default")

    def resolve(node: Json) -> Any:
        section, name = node.get("$ref", "/").split("/")[-2:]
        return document["components"][section][name] if name else node

    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "markdown": lambda text: Markup(markdown.render(text)),
        "inline": lambda text: Markup(markdown.renderInline(text)),
        "pretty": lambda value: msgspec.json.format(json_text(value)),
        "resolve": resolve,
        "type": _type,
        "limits": _limits,
    }
    sections: dict[str, list[Json]] = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            sections.setdefault(operation["tags"][0], []).append(operation | {"path": path, "method": method})
    return templates.get_template("page.html").render(document, sections=sections, root=root)


def _type(schema: Json) -> Markup:
    """A schema in a few words, with a link for each named one."""
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "contentSchema" in schema:
        return _type(schema["contentSchema"])
    if "anyOf" in schema:
        return Markup(" | ").join(map(_type, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return Markup(" | ").join(map(_in_one_line, schema.get("enum") or [schema["const"]]))
    if "prefixItems" in schema:
        return Markup("[{}]").format(Markup(", ").join(map(_type, schema["prefixItems"])))
    if "items" in schema:
        return Markup("list of {}").format(_type(schema["items"]))
    if schema.get("additionalProperties"):
        return Markup("map of {}").format(_type(schema["additionalProperties"]))
    return Markup.escape(schema.get("format") or schema.get("type", "any"))


def _in_one_line(value: Any) -> str:
    return msgspec.json.format(json_text(value), indent=0)


def _limits(schema: Json) -> list[str]:
    found = [form.format(f"{schema[name]:,.0f}") for name, form in _LIMITS.items() if name in schema]
    if "examples" in schema:
        found.append(f"such as {', '.join(map(_in_one_line, schema['examples']))}")
    if schema.get("default") not in (None, "", [], {}):
        found.append(f"default {_in_one_line(schema['default'])}")
    return found + [limit for option in schema.get("anyOf", ()) for limit in _limits(option)]
