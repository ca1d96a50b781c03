"""The later rows of a long table are given under the names of its columns."""

import pytest

from retrieval import Document

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

HEAD = "| Part | Torque | Supplier |\n| --- | --- | --- |\n"
ROWS = [f"| bolt {number} | {number + 3} | maker {number} |\n" for number in range(120)]
TABLE = HEAD + "".join([*ROWS[:90], "| flywheel | 310 | Zenith |\n", *ROWS[90:]])


async def test_a_later_passage_or_chunk_has_the_names_of_the_columns(open_base):
    kb = open_base(short_threshold=0, chunk_size=2000)
    await kb.ingest([Document(doc_id="parts", title="Parts", content=TABLE)])

    [excerpt] = kb.search("flywheel", max_chars=700)
    [whole] = kb.search("flywheel")
    [tiny] = kb.search("flywheel", max_chars=80)
    cited = await kb.passage("parts", whole.label)

    for text in (excerpt.content, excerpt.markdown, cited.content):
        assert HEAD in text.partition("flywheel | 310")[0]
        assert "bolt 0 " not in text
    assert len(excerpt.markdown) <= 700
    assert "flywheel" in tiny.content
    assert whole.content == TABLE.strip()
    assert [chunk.markdown.count(HEAD) for chunk in await kb.chunks("parts")] == [1, 1]
