import re

from scripts import reference
from tests.support.needs import ROOT


def test_the_generated_pages_match_the_code():
    stale = [page.name for page, text in reference.pages().items() if page.read_text(encoding="utf-8") != text]

    assert not stale, "Regenerate them: .venv/bin/python -m scripts.reference"


def test_every_variable_that_the_code_names_is_in_the_reference():
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "gateway").rglob("*.py"))
    named = set(re.findall(r'"((?:TOOLWAY|LLM|AI|OTEL)_[A-Z_]+)"', source))

    assert named - set(" ".join(reference.VARIABLES).split()) == set(), "Add them to scripts/reference.py"
