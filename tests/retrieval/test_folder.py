import json
import shutil

import pytest

from retrieval import Document, DocumentError
from retrieval.workers import Parsed
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, ids, pdf
from tests.support.background import until

pytestmark = pytest.mark.anyio


def jsonl(**texts):
    return "\n".join(json.dumps({"id": doc_id, "text": text}) for doc_id, text in texts.items())


async def test_a_watched_folder_follows_additions_edits_and_removals(kb, folder):
    (folder / "ops").mkdir()
    (folder / "ops/redis.md").write_text(REDIS.content)
    (folder / "leave.txt").write_text(LEAVE.content)
    kb.start()
    await until(lambda: kb.status().state == "ready")
    assert ids(await kb.documents()) == ["leave.txt", "ops/redis.md"]

    (folder / "ops/redis.md").write_text("The cache moved to port 7000.")
    (folder / "leave.txt").unlink()
    await until(lambda: [result.content for result in kb.search("port")] == ["The cache moved to port 7000."])

    assert kb.status().embedded == 3


async def test_unreadable_files_are_named_and_the_others_go_on(kb, folder):
    (folder / "a-scan.pdf").write_bytes(pdf(""))
    (folder / "b-link.md").symlink_to("nowhere")
    (folder / "c.md").write_text(REDIS.content)
    for ignored in (".DS_Store", "~$draft.docx", "c.md~"):
        (folder / ignored).write_text("scratch")

    await kb.sync()

    assert ids(await kb.documents()) == ["c.md"]
    assert list(kb.status().unreadable) == ["a-scan.pdf", "b-link.md"]
    assert kb.status().unreadable["a-scan.pdf"] == "it has no text"

    (folder / "a-scan.pdf").write_bytes(pdf("Now with text."))
    (folder / "b-link.md").unlink()
    await kb.sync()

    assert kb.status().unreadable == {}


async def test_a_file_that_breaks_or_a_folder_that_goes_missing_loses_nothing(kb, folder):
    (folder / "a.pdf").write_bytes(pdf("Oil the chain."))
    await kb.sync()

    (folder / "a.pdf").write_bytes(b"%PDF-half")
    await kb.sync()
    shutil.rmtree(folder)
    await kb.sync()

    assert kb.search("chain")[0].content == "Oil the chain."
    assert await kb.remove("a.pdf")


async def test_a_folder_that_comes_back_restores_what_was_removed_meanwhile(kb, folder):
    (folder / "a.md").write_text(REDIS.content)
    await kb.sync()
    away = folder.rename(folder.with_name("away"))
    await kb.sync()
    await kb.remove("a.md")

    away.rename(folder)
    await kb.sync()

    assert ids(await kb.documents()) == ["a.md"]


async def test_only_the_changed_lines_of_a_jsonl_file_are_embedded_again(kb, folder):
    (folder / "a.jsonl").write_text(jsonl(x=REDIS.content, y=LEAVE.content))
    await kb.sync()

    (folder / "a.jsonl").write_text(jsonl(x=REDIS.content, z=POSTGRES.content))
    await kb.sync()

    assert ids(await kb.documents()) == ["x", "z"]
    assert kb.status().embedded == 3


async def test_jsonl_files_that_share_ids_both_keep_their_documents(kb, folder):
    (folder / "a.jsonl").write_text(jsonl(x=REDIS.content))
    (folder / "b.jsonl").write_text(jsonl(x=LEAVE.content))

    await kb.sync()

    assert ids(await kb.documents()) == ["b.jsonl#x", "x"]


async def test_the_folder_and_ingested_documents_leave_each_other_alone(kb, folder):
    await kb.ingest([REDIS])
    (folder / "a.md").write_text(LEAVE.content)
    await kb.sync()

    with pytest.raises(DocumentError, match="remove it there"):
        await kb.remove("a.md")
    with pytest.raises(DocumentError, match="edit that file"):
        await kb.ingest([Document(doc_id="a.md", content="Other text.")])
    assert ids(await kb.documents()) == ["a.md", "redis"]


async def test_a_search_before_the_first_index_says_why_it_is_empty(open_base, folder, tmp_path, caplog):
    (tmp_path / "no-model").mkdir()
    (folder / "a.md").write_text("Redis listens on 6379.")
    kb = open_base(embedder=str(tmp_path / "no-model"))
    kb.start()

    assert await kb.asearch("port") == []
    assert "the first index has not been built yet" in caplog.text


@pytest.mark.slow
async def test_files_that_earlier_readers_read_are_read_again_or_listed(open_base, folder, monkeypatch):
    (folder / "watched.html").write_text("<p>10<sup>3</sup></p>")
    uploads = [("sent.html", b"<p>Satay</p>"), ("plain.md", b"Soup")]
    with monkeypatch.context() as earlier:
        earlier.setattr("retrieval.loaders.READING", 0)
        earlier.setattr("retrieval.folder.READING", 2)
        earlier.setattr(
            "retrieval.workers.parse", lambda name, *_: Parsed([Document(doc_id=name, content="103")], None)
        )
        before = open_base()
        await before.sync()
        await before.ingest_files(uploads, "hr")
        await before.ingest([Document(doc_id="typed.pdf", content="Given as JSON")])
        await before.close()

    kb = open_base()
    await kb.sync()

    assert (await kb.chunks("watched.html"))[0].markdown == "10³"
    assert kb.status().outdated == ["hr:sent.html"]
    assert "would gain from being sent again" in kb.status().warnings[0]
    assert kb.status(lambda collection: collection != "hr").outdated == []
    await kb.ingest_files(uploads, "hr")
    assert (kb.status().outdated, kb.status().warnings) == ([], [])


async def test_a_watched_file_that_is_emptied_is_removed_and_named(kb, folder):
    (folder / "a.md").write_text("Redis listens on 6379.")
    await kb.sync()
    (folder / "a.md").write_text("")
    await kb.sync()

    assert (await kb.documents(), kb.status().unreadable) == ([], {"a.md": "it is empty"})
