import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval.cleaning import clean, without_page_numbers
from retrieval.markdown import plain

NOISE = [
    "Skip to main content",
    "[Back to top](#top)",
    "Page 3\xa0of 10",
    "当前位置：首页 > 文档 > 网络",
    "[Print this page](#print)",
    "分享到：微信 新浪微博",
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
    "Home > Settings > Privacy",
    "Last modified: 1 May 2024",
    "Edited by Jane Smith, 3 May 2024",
    "最后修订：2024年5月1日",
    "Share on Facebook",
    "Print this page",
    "分享到：财务部、人事部",
    "© 2024 Example Ltd. All rights reserved.",
    "Copyright 2024 Acme. All rights reserved.",
    "© 2020-2024 示例公司 版权所有",
    "© 2024 Acme. Licensed to Bob for 5 seats. All rights reserved.",
    "Put the address between [img] and [/img], and bold text between [b] and [/b].",
    "It costs [s]20[/s] 15, at [url=https://example.com/offer]the shop[/url].",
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


@pytest.mark.parametrize("line", ["Sent from my iPhone", "Page 3 of 10"])
def test_a_line_that_a_colon_introduces_is_content(line):
    assert clean(f"By default it reads:\n\n{line}") == f"By default it reads:\n\n{line}"


def test_breadcrumbs_above_the_title_go():
    assert clean("Home > Docs > Networking\n\n# Ports") == "# Ports"


@pytest.mark.parametrize("footer", ["- {} -", "Page {}", "Page {}/3", "第{}页"])
def test_page_numbers_go(footer):
    pages = [f"Rule {number} is short.\n{footer.format(number)}" for number in (1, 2, 3)]

    assert without_page_numbers(pages) == ["Rule 1 is short.", "Rule 2 is short.", "Rule 3 is short."]


@pytest.mark.parametrize("line", ["# Day {}", "    Step {}", "Allergens: peanuts", "{}", "{}/10", "- {}", "Page 1{}"])
def test_other_lines_at_the_edges_of_pages_are_content(line):
    pages = [f"{line.format(number)}\nTurn the key.\n{line.format(number)}" for number in (1, 2, 3, 4)]

    assert without_page_numbers(pages) == pages
