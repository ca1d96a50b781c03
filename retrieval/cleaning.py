"""Removes what is not content: page furniture, edit histories and forum markup.

A rule is a pattern whose match is removed, apart from a group named `keep`. No rule reaches into code or a table.
The built-in ones match whole lines of a telling shape, or paired tags, so that a sentence about them is left alone.
"""

import re
from collections import Counter
from collections.abc import Sequence

from retrieval.markdown import Outline, merged, without

_DATE = (
    r"(?:\d{4}[-/年.]\d\d?[-/月.]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d? \w+,? \d{4}|\w+\.? \d\d?\w{0,2},? \d{4})"
)
_WHEN = rf"(?:\w{{3}},? )?{_DATE}(?:,? ?(?:at )?\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?(?: \(?UTC\)?)?)?"
_WHO = r"\S{1,40}(?: \S{1,40})?"
_NO_SENTENCE = r"(?<![.。!！:：;；,，*_\s])"

_FURNITURE = (
    r"\[?(?:skip to (?:main )?content|jump to (?:navigation|search)|back to top|print this page|edit this page"
    r"(?: on github)?|返回顶部|回到顶部|打印本页)(?:\]\(\S*\))?",
    r"page \d+ of \d+|第 ?\d+ ?页 ?[,，/]? ?共 ?\d+ ?页",
    r"was this (?:page|article) helpful\?(?: yes\W{1,3}no)?",
    r"share (?:this )?on (?:facebook|twitter|linkedin)|分享到[:：]",
    r"分享到[:：].{1,40}" + _NO_SENTENCE,
    r"(?:copyright )?(?:©|\(c\)|copyright) ?\d{4}.{0,80}(?:all rights reserved|版权所有)[.。]?",
    r"(?:home|首页|当前位置[:：] ?首页)(?: ?[>»›] ?[^>»›\n]{1,40}){2,6}" + _NO_SENTENCE,
    r"[上下]一篇[:：].{1,80}" + _NO_SENTENCE,
)
_EDIT_HISTORY = (
    rf"(?:(?:this (?:page|post) was )?last (?:edited|modified)|edited):?(?: by {_WHO})?[;,]?(?: on| at)? {_WHEN}"
    rf"(?: by {_WHO})?(?:[,;] edited \d+ times? in total)?\.?",
    rf"\[? ?本帖最后由 ?.{{1,40}}? ?于 ?{_WHEN} ?编辑 ?\]?",
    rf"(?:本页面?)?最后(?:编辑|修改|修订)(?:于|时间)?[:：]? ?{_WHEN}。?",
)
_FORUM = (r"sent from my (?:iphone|ipad|android)(?: using tapatalk)?", r"只看该作者|回复\s+(?:使用道具\s+)?举报")


def _tag(names: str, group: str) -> re.Pattern[str]:
    """A pair of BBCode tags with no other of its name inside. Outer pairs go in later rounds."""
    return re.compile(rf"\[({names})(?:=[^\]\n]*)?\]({group}(?:(?!\[\1[\]=]).)*?)\[/\1\]", re.IGNORECASE | re.DOTALL)


_LINES = "|".join(_FURNITURE + _EDIT_HISTORY + _FORUM).replace(" ", "[ \xa0]")
_RULES = (
    re.compile(rf"^[*_]{{0,2}}(?:{_LINES})[*_]{{0,2}} *$\n?", re.IGNORECASE | re.MULTILINE),
    re.compile(r"^(?P<keep>#+ [^\n]{1,200}?) ?(?:\[\[?(?:edit|编辑)\](?:\(\S*\)\])?|\[[¶#]\]\(.*\)|¶)$", re.MULTILINE),
    _tag("b|i|u|s|color|size|font|align|center|quote|url|email|list|spoiler|hide", "?P<keep>"),
    _tag("img|attach|attachimg", "?:"),
    re.compile(r"[\0\u00ad\u200b\ufeff]|\x1b\[[\d;]*m"),  # invisible, and they break a word or join it
    re.compile(r"(?<=\n\n)\n+"),
)
_FORUM_CODE = _tag("code", "?P<keep>")
_PAGE_NUMBER = re.compile(r"(?:page |第)?[-– ]*#[-– ]*(?:/ ?\d+|页)?", re.IGNORECASE)
_COUNTED_THING = re.compile(r"\w+ ?#(?:\W.*)?")
"""Such as "Step 2" on page 2, which is content."""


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


def without_running_lines(pages: list[str]) -> list[str]:
    """Remove page numbers, and the repeats of a header or footer that most pages share."""
    if len(pages) < 3:
        return pages
    lines = [page.rstrip().lstrip("\n").split("\n") for page in pages]
    for edge in (0, -1):
        shapes = {
            number: re.sub(rf"\b{number}\b", "#", page[edge].strip())
            for number, page in enumerate(lines, 1)
            if len(page) > 1 and len(page[edge]) < 100 and not page[edge].rstrip().endswith((".", "。", "|", "```"))
        }
        counts = Counter(shapes.values())
        seen = set()
        for number, shape in shapes.items():
            repeat = shape in seen and not _COUNTED_THING.fullmatch(shape)
            if counts[shape] > len(pages) / 2 and (repeat or _PAGE_NUMBER.fullmatch(shape)):
                del lines[number - 1][edge]
            seen.add(shape)
    return ["\n".join(page) for page in lines]
