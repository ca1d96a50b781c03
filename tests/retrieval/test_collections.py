"""Collections and uploads, in the embedded index and on a Qdrant server alike."""

import asyncio
import json
from functools import partial

import pytest

from retrieval import Document, DocumentError
from tests.retrieval.qdrant_server import qdrant_server
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, saved_by_libreoffice
from tests.support.background import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(params=["embedded", "server"])
def open_base(request, open_base):
    if request.param == "embedded":
        yield open_base
    else:
        with qdrant_server() as url:
            yield partial(open_base, qdrant_url=url)


def jsonl(*texts, numbered=True):
    lines = [{"id": number, "text": text} if numbered else {"text": text} for number, text in enumerate(texts, 1)]
    return "\n".join(map(json.dumps, lines)).encode()


async def texts(kb):
    return {each.doc_id: each.summary for each in await kb.documents()}


async def test_another_collection_has_no_part_in_a_search(kb):
    await kb.ingest([REDIS, POSTGRES, LEAVE])
    alone = kb.search("cache server port")

    await kb.ingest(Document(doc_id=str(n), collection="sales", content="cache server port") for n in range(410))

    assert kb.search("cache server port", collections=["default"]) == alone
    assert {result.collection for result in kb.search("cache server port")} == {"sales"}
    assert kb.search("port", collections=[]) == kb.search("port", collections=["absent"]) == []
    assert kb.status().collections == {"default": 3, "sales": 410}
    assert kb.status(lambda name: name == "default").passages == 3


async def test_ids_are_unique_within_a_collection(kb):
    await kb.ingest(Document(doc_id="1", collection=name, content=f"Of {name}.") for name in ("hr", "sales"))

    assert await kb.remove("1", "hr")

    assert not await kb.remove("1")
    assert [(each.collection, each.content) for each in kb.search("of")] == [("sales", "Of sales.")]
    assert await kb.collections() == ["sales"]


async def test_a_collections_folder_within_the_default_one_is_its_own(open_base, folder):
    (folder / "hr").mkdir()
    (folder / "hr/leave.md").write_text(LEAVE.content)
    (folder / "redis.md").write_text(REDIS.content)
    kb = open_base(collections={"hr": {"dir": folder / "hr"}, "legal": {"dir": folder / "mistyped"}})

    await kb.sync()

    assert [(d.collection, d.doc_id) for d in await kb.documents()] == [("default", "redis.md"), ("hr", "leave.md")]
    assert kb.status().warnings == ["The folder rag.collections.legal.dir does not exist."]


@pytest.mark.parametrize("numbered", [True, False])
async def test_a_file_that_is_uploaded_again_leaves_only_its_new_text(kb, numbered):
    await kb.ingest_files(
        [("faq.jsonl", jsonl("We ship daily.", "We are shut on Sundays.", "Return it in 30 days.", numbered=numbered))]
    )

    added, _ = await kb.ingest_files(
        [("faq.jsonl", jsonl("We ship daily.", "Return it in 14 days.", numbered=numbered))]
    )

    assert [result.content for result in kb.search("return 30 days")] == ["Return it in 14 days.", "We ship daily."]
    assert [each.replaced for each in added] == [True, True]
    assert kb.status().embedded == 4


async def test_uploads_that_share_ids_keep_all_their_documents_even_when_sent_at_once(kb):
    await asyncio.gather(
        kb.ingest_files([("products.jsonl", jsonl("Kettle.", "Jug."))]),
        kb.ingest_files([("stores.jsonl", jsonl("Lyon.", "Oslo."))]),
    )
    await kb.ingest_files([("stores.jsonl", jsonl("Lyon.", "Bergen."))])
    assert sorted((await texts(kb)).values()) == ["Bergen.", "Jug.", "Kettle.", "Lyon."]

    await kb.remove("products.jsonl")

    assert sorted((await texts(kb)).values()) == ["Bergen.", "Lyon."]


async def test_a_file_takes_over_documents_with_no_known_origin_only_if_it_is_evidently_theirs(kb):
    await kb.ingest([Document(doc_id="1", content="Kettle."), Document(doc_id="2", content="Jug.")])

    await kb.ingest_files([("stores.jsonl", jsonl("Lyon.")), ("products.jsonl", jsonl("Kettle.", "Mug."))])

    assert await texts(kb) == {"1": "Kettle.", "2": "Mug.", "stores.jsonl#1": "Lyon."}


async def test_an_upload_outlives_a_watched_file_of_its_name(kb, folder):
    await kb.ingest_files([("good.md", b"Uploaded.")])
    (folder / "good.md").write_text("Watched.")
    await kb.sync()
    assert await texts(kb) == {"good.md": "Uploaded.", "good.md#file": "Watched."}

    (folder / "good.md").unlink()
    await kb.sync()

    assert await texts(kb) == {"good.md": "Uploaded."}


async def test_a_correction_wins_over_the_long_file_that_is_still_being_indexed(kb):
    long = asyncio.create_task(kb.ingest_files([("a.txt", filler(1100).encode())]))
    await until(lambda: 0 < kb.status().progress < 1)
    assert (kb.status().done, kb.status().total) == (0, 1)

    [added], _ = await kb.ingest_files([("a.txt", b"Corrected.")])
    await long

    assert (await texts(kb), added.replaced) == ({"a.txt": "Corrected."}, True)


async def test_refusals_and_warnings_outlive_a_restart_until_they_are_put_right(open_base):
    before = open_base()
    await before.ingest_files([("a.md", b""), ("b.md", b""), ("c.pdf", saved_by_libreoffice("contract.pdf"))], "hr")
    await before.close()
    kb = open_base()
    await kb.sync()
    assert kb.status().unreadable == {"hr:a.md": "it is empty", "hr:b.md": "it is empty"}
    assert kb.status().warnings[0].startswith("hr:c.pdf: text was read by OCR")

    await kb.ingest_files([("a.md", b"Text.")], "hr")
    await kb.dismiss_refusal("b.md", "hr")
    await kb.remove("c.pdf", "hr")

    assert (kb.status().unreadable, kb.status().warnings) == ({}, [])


async def test_the_highlight_is_the_fact_and_not_the_heading_above_it(kb):
    content = "# Leave\n\nAsk your manager about parking. Staff get twenty-five days off a year."
    await kb.ingest([Document(doc_id="policy", content=content)])

    [result] = kb.search("how much leave")

    assert result.highlight == "Staff get twenty-five days off a year."


async def test_a_label_opens_its_passage_until_that_passage_changes(kb):
    def guide(level, noon):
        return Document(doc_id="g", content=f"# Parking\n\nUse level {level}.\n\n# Lunch\n\nIt is at {noon}.")

    await kb.ingest([guide(2, "noon")])
    label = kb.search("parking")[0].label

    await kb.ingest([guide(2, "one")])
    assert (await kb.passage("g", label)).highlight == "Parking\n\nUse level 2."
    await kb.ingest([guide(3, "one")])
    assert await kb.passage("g", label) is None


@pytest.mark.parametrize("fields", [{"collection": "a/b"}, {"collection": ""}, {"url": "javascript:alert(1)"}])
async def test_a_bad_collection_or_url_is_refused(kb, fields):
    with pytest.raises(DocumentError, match=next(iter(fields))):
        await kb.ingest([Document(doc_id="1", content="Text.", **fields)])
