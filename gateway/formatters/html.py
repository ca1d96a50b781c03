"""A result as an HTML fragment, made from its Markdown. It can hold no raw HTML, link or image."""

from jinja2 import Environment
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markupsafe import Markup

_FRAGMENT = """\
<div class="tool-result{% if failed %} tool-error{% endif %}">
{% if preformatted %}<pre>{{ body }}</pre>
{% else %}{{ body }}{% endif %}</div>"""


class HtmlRenderer:
    def __init__(self) -> None:
        self._fragment = Environment(autoescape=True).from_string(_FRAGMENT)
        self._markdown = MarkdownIt("js-default").disable(["image", "link", "autolink", "reference"])
        self._markdown.inline.ruler.push("line_break", _line_break)

    def from_markdown(self, markdown: str, *, failed: bool) -> str:
        return self._fragment.render(body=Markup(self._markdown.render(markdown)), failed=failed)

    def from_text(self, text: str, *, failed: bool) -> str:
        return self._fragment.render(body=text, failed=failed, preformatted=True)


def _line_break(state: StateInline, silent: bool) -> bool:
    """`<br>` is how a table's cell holds a newline. One in the data itself has been escaped, and does not get here."""
    if not state.src.startswith("<br>", state.pos):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos += len("<br>")
    return True
