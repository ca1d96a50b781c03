"""Removes what is not content: page furniture, edit histories and forum markup.

A rule is a pattern whose match is removed, apart from a group named `keep`. No rule reaches into code or a table.
The built-in ones match whole lines of a telling shape, or paired tags, so that a sentence about them is left alone.
Noise that stays costs little, and content that goes can never be found. So a line that could be either one stays.
"""

import re
from collections.abc import Sequence

from retrieval.markdown import Outline, merged, without

_DATE = (
    r"(?:\d{4}[-/年.]\d\d?[-/月.]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d? \w+,? \d{4}|\w+\.? \d\d?\w{0,2},? \d{4})"
)
_WHEN = rf"(?:\w{{3}},? )?{_DATE}(?:,? ?(?:at )?\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?(?: \(?UTC\)?)?)?"
_WHO = r"\S{1,40}(?: \S{1,40})?"
_NO_SENTENCE = r"(?<![.。!！:：;；,，*_\s])"

_NETWORK = r"(?:微信|朋友圈|(?:新浪|腾讯)?微博|QQ(?:空间|好友)?|豆瓣|人人网?|更多)"
_CRUMBS = r"(?: ?[>»›] ?[^>»›\n]{1,40}){2,6}" + _NO_SENTENCE

_FURNITURE = (
    r"\[?(?:skip to (?:main )?content|jump to (?:navigation|search)|back to top|edit this page on github"
    r"|返回顶部|回到顶部)(?:\]\(\S*\))?",
    # Unless they are links, these could be the steps of a checklist.
    r"\[(?:print this page|edit this page|打印本页|share (?:this )?on (?:facebook|twitter|linkedin))\]\(\S*\)",
    r"page \d+ of \d+|第 ?\d+ ?页 ?[,，/]? ?共 ?\d+ ?页",
    r"was this (?:page|article) helpful\? yes\W{1,3}no",
    rf"分享到[:：](?:[、，,|]? ?{_NETWORK})+",
    rf"当前位置[:：] ?首页{_CRUMBS}",
    rf"\A\n*(?:home|首页){_CRUMBS}(?=\n+#)",  # above the title. Elsewhere it is the way to a menu's item.
    r"[上下]一篇[:：].{1,80}" + _NO_SENTENCE,
)
# The stamps of forums and wikis. "Last modified: 1 May 2024" is the date of a policy, and stays.
_EDIT_HISTORY = (
    rf"last edited by {_WHO}[;,]?(?: on| at)? (?=.*\d:\d\d){_WHEN}(?:[,;] edited \d+ times? in total)?\.?",
    rf"this (?:page|post) was last edited(?: by {_WHO})?(?: on| at)? {_WHEN}(?: by {_WHO})?\.?",
    rf"\[? ?本帖最后由 ?.{{1,40}}? ?于 ?{_WHEN} ?编辑 ?\]?",
    rf"本页面?最后(?:编辑|修改|修订)(?:于|时间)?[:：]? ?{_WHEN}。?",
)
_FORUM = (r"sent from my (?:iphone|ipad|android)(?: using tapatalk)?", r"只看该作者|回复\s+(?:使用道具\s+)?举报")


def _tag(names: str, group: str) -> re.Pattern[str]:
    """A pair of BBCode tags with no other of its name inside. Outer pairs go in later rounds.

    A tag with a space on each side is a word of a sentence about tags.
    """
    opening = rf"(?!(?<= )\[\w+\] )\[({names})(?:=[^\]\n]*)?\]"
    return re.compile(rf"{opening}({group}(?:(?!\[\1[\]=]).)*?)\[/\1\]", re.IGNORECASE | re.DOTALL)


_NOT_INTRODUCED = r"(?<![:：]\n)(?<![:：]\n\n)"
_LINES = "|".join(_FURNITURE + _EDIT_HISTORY + _FORUM).replace(" ", "[ \xa0]")
_RULES = (
    re.compile(rf"^{_NOT_INTRODUCED}[*_]{{0,2}}(?:{_LINES})[*_]{{0,2}} *$\n?", re.IGNORECASE | re.MULTILINE),
    re.compile(r"^(?P<keep>#+ [^\n]{1,200}?) ?(?:\[\[?(?:edit|编辑)\](?:\(\S*\)\])?|\[[¶#]\]\(.*\)|¶)$", re.MULTILINE),
    # What is struck out, and where a link leads, is told by the tag alone. So [s] and [url=…] stay.
    _tag("b|i|u|color|size|font|align|center|quote|url(?!=)|email(?!=)|list|spoiler|hide", "?P<keep>"),
    re.compile(r"\[(img|attach|attachimg)(?:=[^\]\n]*)?\][!-Z^-~]*\[/\1\]", re.IGNORECASE),
    re.compile(r"[\0\u00ad\u200b\ufeff]|\x1b\[[\d;]*m"),  # invisible, and they break a word or join it
    re.compile(r"(?<=\n\n)\n+"),
)
_FORUM_CODE = _tag("code", "?P<keep>")
_PAGE_NUMBER = re.compile(r"page (\d+)(?: ?/ ?\d+)?|[-–—] ?(\d+) ?[-–—]|第 ?(\d+) ?页", re.IGNORECASE)
"""A bare number could be a quantity, and 3/10 a score."""


def clean(text: str, patterns: Sequence[str] = ()) -> str:
    """Apply the built-in rules and the user's patterns until nothing changes."""
    rules = [*_RULES, *(re.compile(pattern, re.MULTILINE) for pattern in patterns)]
    text = _fence_forum_code(re.sub(r"\r\n?", "\n", text))
    while cuts := merged(Outline(text).matches(rules)):
        text = without(text, cuts)
    return text.strip("\n").rstrip()


def _fence_forum_code(text: str) -> str:
    if "[/code]" not in text.lower():
        return text
    tags = set(Outline(text).matches([_FORUM_CODE]))

    def fenced(code: re.Match[str]) -> str:
        outside_code = (code.start(), code.start("keep")) in tags
        return "\n```\n" + code["keep"].strip("\n") + "\n```\n" if outside_code else code[0]

    return _FORUM_CODE.sub(fenced, text)


def without_page_numbers(pages: list[str]) -> list[str]:
    """Remove each page's own number from its first or last line, where most pages have it there.

    Other lines that the pages share stay. Nothing tells a running footer from "Allergens: peanuts" under each dish.
    """
    if len(pages) < 3:
        return pages
    lines = [page.rstrip().lstrip("\n").split("\n") for page in pages]
    for edge in (0, -1):
        numbered = [page for number, page in enumerate(lines, 1) if page and _page_number(page[edge]) == str(number)]
        if len(numbered) > len(pages) / 2:
            for page in numbered:
                del page[edge]
    return ["\n".join(page) for page in lines]


def _page_number(line: str) -> str | None:
    match = _PAGE_NUMBER.fullmatch(line.strip())
    return "".join(match.groups("")) if match else None
