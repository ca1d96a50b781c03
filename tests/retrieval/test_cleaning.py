import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval.cleaning import clean, without_running_lines
from retrieval.markdown import plain

NOISE = [
    "Skip to main content",
    "[Back to top](#top)",
    "Page 3\xa0of 10",
    "Home > Docs > Networking",
    "© 2024 Example Ltd. All rights reserved.",
    "Last edited by alice on 2023-04-01 10:22",
    "Last edited by bob on Mon Jan 02, 2023 3:04 pm, edited 2 times in total.",
    "This page was last edited on 3 May 2024, at 09:15 (UTC).",
    "本帖最后由 张三 于 2020-1-5 12:00 编辑",
    "Sent from my iPhone",
    "上一篇：如何安装 Nginx",
    "\x1b[32m\0",
    "[img]a.png[/img]",
]
CONTENT = [
    "The file was last edited by root on 2023-04-01, which broke the build.",
    "Edited 2023-04-01: the port is now 8443.",
    "Click Back to top to return, or see Page 3 of 10.",
    "Use items[i] and grid[b][u], then call handlers[0](event).",
    "2*3*4 is 24, a * b * c is a product, and f(**a, **b) unpacks __init__ and *.py or *.md files.",
    "Keep x < 3 and y > 4 in <div> tags.",
    "Home > Settings > Privacy opens the panel.",
    "上一篇：文章里讲过，端口要改成 8080。",
    "Copyright 2024 was the year the law changed.",
]


@pytest.mark.parametrize("line", NOISE)
def test_noise_is_removed_from_prose_and_left_in_code(line):
    code = f"```\n{line}\n\n\n\nend\n```"

    assert clean(f"Before.\n\n{line}\n\nAfter.\n\n{code}") == f"Before.\n\nAfter.\n\n{code}"


@pytest.mark.parametrize("sentence", CONTENT)
def test_ordinary_sentences_are_untouched(sentence):
    assert plain(clean(sentence)) == sentence


def test_tables_and_inline_code_are_untouched():
    text = "Write `[b]bold[/b]` so:\n\n| tag | use |\n|---|---|\n| [b]x[/b] | Back to top |"

    assert clean(text) == text


def test_rules_repeat_until_nothing_changes():
    assert clean("[quote=a][quote=b][b]Restart[/b] it.[/quote][/quote]\n[i]Sent from my iPhone[/i]") == "Restart it."


def test_forum_code_becomes_a_code_block():
    assert clean("Try:[code]x = a[b]1[/b][/code]") == "Try:\n```\nx = a[b]1[/b]\n```"


def test_users_add_rules_of_their_own():
    text = "ACME INTERNAL\nSee {{link:the guide}}.\n\n```\nACME INTERNAL\n```"

    cleaned = clean(text, [r"^ACME INTERNAL\n", r"\{\{link:(?P<keep>.*?)\}\}", "x*"])

    assert cleaned == "See the guide.\n\n```\nACME INTERNAL\n```"


@given(st.lists(st.sampled_from([*NOISE, *CONTENT, "\n", "\n\n", " ", "```", "[b]", "[/b]", "# "])).map("".join))
def test_cleaning_twice_changes_nothing_more(text):
    assert clean(clean(text)) == clean(text)


def test_plain_text_loses_the_markup_and_keeps_the_code():
    text = "# Set-up\n\nRun **all** of `make **x**`, see [the guide](https://example.com).\n\n```sh\n# **now**\n```\n"

    assert plain(text) == "Set-up\n\nRun all of make **x**, see the guide.\n\n# **now**\n"


def test_running_headers_are_kept_once_and_page_numbers_go():
    pages = [f"ACME Handbook\nRule {number} is short.\n- {number} -" for number in (1, 2, 3)]

    assert without_running_lines(pages) == ["ACME Handbook\nRule 1 is short.", "Rule 2 is short.", "Rule 3 is short."]


def test_numbered_steps_and_indentation_at_the_top_of_pages_are_content():
    pages = [f"    Step {number}\nTurn the key." for number in (1, 2, 3)]

    assert without_running_lines(pages) == pages
