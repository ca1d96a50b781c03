from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from retrieval.markdown import Outline
from retrieval.splitting import Splitter


def spans(text, size, overlap):
    outline = Outline(text)
    return list(Splitter(outline, [start for (start, _), _ in outline.headings]).chunks(size, overlap))


def chunks(text, size, overlap=0):
    return [text[start:end] for start, end in spans(text, size, overlap)]


@given(
    st.lists(st.sampled_from(["word ", "End. ", "句子。", "\n\n", "\n# Head\n", "\n```\n", "x" * 150]), min_size=1),
    st.integers(100, 300),
    st.integers(0, 99),
)
def test_chunks_cover_the_text_within_their_size_and_overlap(parts, size, overlap):
    text = "".join(parts)

    found = spans(text, size, overlap)

    assert (found[0][0], found[-1][1]) == (0, len(text))
    assert all(0 < end - start <= size for start, end in found)
    assert all(0 <= before[1] - after[0] <= overlap and after[1] > before[1] for before, after in pairwise(found))


def test_a_heading_is_a_better_cut_than_a_later_paragraph():
    first, second = "# One\n\n" + "Some words. " * 5 + "\n\n", "# Two\n\nShort.\n\n" + "More words. " * 5

    assert chunks(first + second, 100) == [first, second]


def test_chinese_is_cut_and_overlapped_at_its_sentences():
    found = chunks("".join(f"这是第{number}个句子，它没有空格。" for number in range(40)), 100, 30)

    assert all(chunk.startswith("这是") and chunk.endswith("。") for chunk in found)
    assert all(after[:10] in before for before, after in pairwise(found))


def test_a_code_block_that_fits_is_not_cut():
    code = "```\nfirst()\n\nsecond()\n\n" + "third()\n" * 5 + "```"

    assert chunks("Some words. " * 5 + "\n\n" + code, 100)[1] == code
