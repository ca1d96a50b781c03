"""A turn's steps on standard error. Others' text reaches rich only as `Text` or Markdown, and only through `safe`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.padding import Padding
from rich.segment import Segment, SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from gateway.cli.text import counted, safe
from gateway.events import Compacted, Event, Finished, Output, ToolCalled, ToolReturned
from gateway.executor import CallReport

_BRIEF_CHARS = 300
_DRAFT_CHARS = 6000  # more than a screenful, and little enough to lay out ten times a second
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("image")


class Prose(Markdown):
    """Markdown that hides nothing: HTML and line breaks stay as written, and a link shows where it leads."""

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False, code_theme="ansi_dark")
        self.parsed = _PARSER.parse(safe(text))
        for token in (child for block in self.parsed for child in block.children or ()):
            token.type = token.type.replace("softbreak", "hardbreak")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):  # an entity, such as &#x202e;, is decoded by now
            yield part._replace(text=safe(part.text)) if isinstance(part, Segment) else part


class Display:
    """Whether a step's text is a thought or the answer shows only at its end, so until then it is a passing draft."""

    def __init__(self, *, whole: bool) -> None:
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._whole = whole
        self._live: Live | None = None
        self._spinner = Spinner("dots", style="dim")
        self._reasoning = self._text = ""

    def say(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(safe(text), style), soft_wrap=True)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._start_draft()
        try:
            yield
        except BaseException:
            self._end_thought()
            raise
        finally:
            self._stop_draft()
            self._reasoning = self._text = ""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the screen to a prompt."""
        self._stop_draft()
        yield
        self._start_draft()

    def show(self, event: Event) -> None:
        match event:
            case Output():
                self._reasoning += event.reasoning
                self._end_reasoning(whole_lines=not event.text)
                self._text += event.text
            case ToolCalled():
                self._end_thought()
                self._line("→", event.tool_name, "cyan", self._brief(_json(event.arguments)))
            case ToolReturned():
                self._result(event.report)
            case Compacted():
                how = "Summarised" if event.method == "summary" else "Left out"
                self.say(f"{how} {counted(event.messages, 'older message')}, to fit the model's window.")
            case Finished():
                self._end_reasoning()
                self._text = ""
                self.say(f"{counted(event.report.steps, 'step')}, {counted(event.usage['total_tokens'], 'token')}")

    def show_arguments(self, arguments: dict[str, Any]) -> None:
        """In full, and with code on its own lines, for somebody who has to decide."""
        for name, value in arguments.items():
            self.console.print(Text(f"  {safe(_json(name)[1:-1])}:", "bold"))
            text = value if isinstance(value, str) else _json(value)
            self.console.print(Padding(Text(safe(text)), (0, 0, 0, 4), expand=False))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The draft's last lines: what has scrolled off the screen could not be erased."""
        if self._text or self._reasoning:
            draft = Prose(self._text[-_DRAFT_CHARS:]) if self._text else Text(safe(self._reasoning), "dim italic")
            lines = console.render_lines(draft, options.update(height=None), pad=False)
            yield SegmentLines(lines[-max(console.height - 3, 1) :], new_lines=True)
        yield self._spinner

    def _start_draft(self) -> None:
        if self.console.is_interactive:
            self._live = Live(self, console=self.console, transient=True, refresh_per_second=10)
            self._live.start()

    def _stop_draft(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _end_reasoning(self, *, whole_lines: bool = False) -> None:
        if whole_lines:
            done, _, self._reasoning = self._reasoning.rpartition("\n")
        else:
            done = self._reasoning
            self._reasoning = ""
        if done.strip():
            self.say(done.strip("\n"), "dim italic")

    def _end_thought(self) -> None:
        self._end_reasoning()
        thought = self._text.strip()
        self._text = ""
        if thought:
            self.say(thought, "italic")

    def _result(self, report: CallReport) -> None:
        result = report.result
        about = report.metadata
        took = "cached" if about.cached else f"{about.elapsed_ms:,.0f} ms"
        if result.success:
            self._line("✓", about.tool_name, "green", f"{self._brief(report.formatted)}  ({took})")
        else:
            self._line("✗", about.tool_name, "red", self._brief(result.error or report.formatted))

    def _line(self, mark: str, name: str, style: str, detail: str) -> None:
        self.console.print(Text.assemble((f"{mark} {safe(name)} ", style), (safe(detail), "dim")), soft_wrap=True)

    def _brief(self, text: str) -> str:
        if self._whole:
            return text
        brief = " ".join(text[:_BRIEF_CHARS].split())
        if len(text) > _BRIEF_CHARS:
            brief += "… (-v shows it all)"
        return brief


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
