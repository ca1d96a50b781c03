import asyncio
import random
import sys
from contextlib import closing

import pytest

from retrieval import Document, KnowledgeError, Settings
from retrieval.workers import Parsed
from tests.retrieval.qdrant_server import qdrant_server
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, ids
from tests.support import needs
from tests.support.background import until

pytestmark = pytest.mark.anyio


def qdrant_at(path):
    from qdrant_client import QdrantClient

    return closing(QdrantClient(path=str(path)))


def vector_counts(path):
    with qdrant_at(path) as qdrant:
        return [qdrant.count(c.name).count for c in qdrant.get_collections().collections if "passages" in c.name]


async def test_a_restart_embeds_nothing_and_notices_what_went_meanwhile(open_base, folder):
    (folder / "leave.md").write_text(LEAVE.content)
    (folder / "old.md").write_text("Soon gone.")
    before = open_base()
    await before.ingest([REDIS, POSTGRES])
    await before.sync()
    await before.remove("postgres")
    await before.close()
    (folder / "old.md").unlink()

    after = open_base()
    await after.sync()
    await after.ingest([REDIS])

    assert ids(after.search("holiday allowance")) == ["leave.md", "redis"]
    assert after.status().embedded == 0


async def test_scores_do_not_depend_on_what_the_base_once_held(open_base):
    worn, fresh = open_base(), open_base(path=None)
    await worn.ingest([REDIS, LEAVE])
    for port in range(6):
        await worn.ingest([Document(doc_id="postgres", content=f"The cache of the database is on port {port}.")])
    await worn.ingest([POSTGRES])
    await fresh.ingest([POSTGRES, LEAVE, REDIS])

    assert worn.search("cache database port") == fresh.search("cache database port")
    assert await worn.version() == await fresh.version()


async def test_changed_settings_reach_documents_that_are_already_stored(open_base, tmp_path):
    before = open_base()
    await before.ingest([REDIS])
    await before.close()

    after = open_base(clean_patterns=("cache ",))

    assert after.search("port")[0].content == "The server listens on port 6379."
    await after.close()
    assert vector_counts(tmp_path / "index") == [1]


async def test_a_copyright_notice_can_be_found(open_base, folder):
    text = "The pump runs at night.\n\nCopyright 2024 Acme. All rights reserved."
    (folder / "pump.txt").write_text(text)
    base = open_base()

    await base.sync()

    assert base.search("copyright Acme")[0].content == text


async def test_what_an_earlier_cleaning_or_reader_removed_comes_back(open_base, folder, monkeypatch):
    (folder / "menu.html").write_text("<p>Satay</p><footer>Closed on Mondays</footer>")
    pages = [f"Day {number}\nA walk.\nAllergens: peanuts" for number in (1, 2, 3, 4)]
    with monkeypatch.context() as earlier:
        earlier.setattr("retrieval.index.RECIPE", 1)
        earlier.setattr("retrieval.records.without_page_numbers", lambda pages: pages[:1])
        earlier.setattr("retrieval.folder.READING", 1)
        earlier.setattr(
            "retrieval.workers.parse", lambda *_: Parsed([Document(doc_id="menu.html", content="Satay")], None)
        )
        before = open_base()
        await before.ingest([Document(doc_id="trip", content="\f".join(pages)), REDIS])
        await before.sync()
        await before.close()

    after = open_base()
    await after.sync()

    found = {result.doc_id: result.content for result in after.search("peanuts on Mondays")}
    assert found == {"trip": "\n\n".join(pages), "menu.html": "Satay\n\nClosed on Mondays", "redis": REDIS.content}
    assert after.status().embedded == 5  # the four pages and the menu, and not the text that is as it was


@pytest.mark.slow
async def test_a_changed_embedder_is_noticed(open_base, tmp_path):
    before = open_base()
    await before.ingest([REDIS, LEAVE])
    await before.close()

    after = open_base(language="multilingual")

    assert after.search("带薪假期")[0].doc_id == "leave"
    assert after.status().embedded == 2
    await after.close()
    assert vector_counts(tmp_path / "index") == [2]


async def test_an_index_in_a_later_format_is_refused(open_base, tmp_path):
    before = open_base()
    await before.ingest([REDIS])
    await before.close()
    with qdrant_at(tmp_path / "index") as qdrant:
        qdrant.set_payload("toolway_documents", {"format": 3}, [0])

    with pytest.raises(KnowledgeError, match="has format 3"):
        open_base().search("port")


async def test_a_damaged_index_is_named(open_base, tmp_path):
    (tmp_path / "index").mkdir()
    (tmp_path / "index/meta.json").write_text("{")

    with pytest.raises(KnowledgeError, match="remove it to index afresh"):
        await open_base().documents()


async def test_the_embedded_index_has_one_owner(open_base):
    await open_base().documents()

    with pytest.raises(KnowledgeError, match=r"set rag\.qdrant_url"):
        await open_base().documents()


async def test_searches_go_on_during_long_indexing_and_closing_stops_it(kb, folder):
    await kb.ingest([REDIS])
    for number in range(500):
        (folder / f"{number}.txt").write_text(filler(60, f"depot {number}"))
    kb.start()
    await until(lambda: kb.status().done > 0)

    assert (await kb.asearch("redis port"))[0].doc_id == "redis"
    assert kb.status().state == "indexing"
    await kb.close()
    assert kb.status().documents < 500


WRITER = """
import asyncio, itertools, sys
from retrieval import Document, KnowledgeBase

async def main():
    kb = KnowledgeBase(path=sys.argv[1])
    for version in itertools.count():
        content = "".join(f"# Part {part}\\n\\nVersion {version}\\n\\n" for part in range(40))
        await kb.ingest([Document(doc_id=str(version % 3), content=content)])
        print(version, flush=True)

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_a_kill_loses_no_indexed_document_and_leaves_the_indexes_in_step(open_base, tmp_path, seed):
    writer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WRITER, tmp_path / "index", cwd=needs.ROOT, stdout=asyncio.subprocess.PIPE
    )
    try:
        while int(await writer.stdout.readline()) < 4:
            pass
        [vectors] = (tmp_path / "index/collection").glob("*passages*/storage.sqlite")
        written = vectors.stat().st_mtime_ns
        await until(lambda: vectors.stat().st_mtime_ns != written)
        await asyncio.sleep(random.Random(seed).random() * 0.05)
    finally:
        writer.kill()
        await writer.wait()

    kb = open_base()
    versions = [set(result.content.split("\n\n")[1::2]) for result in kb.search("version")]

    assert [len(found) for found in versions] == [1, 1, 1]
    assert min(int(found.pop().split()[1]) for found in versions) >= 2
    assert kb.status().embedded == 0
    await kb.close()
    assert vector_counts(tmp_path / "index") == [120]


async def test_a_batch_of_documents_waits_for_the_disk_only_a_few_times(open_base, tmp_path):
    def commits():
        """SQLite counts them in the header of each file."""
        files = (tmp_path / "index/collection").glob("*/storage.sqlite")
        return sum(int.from_bytes(file.read_bytes()[24:28]) for file in files)

    kb = open_base()
    await kb.ingest([REDIS])
    before = commits()

    for text in ("First.", "Second."):
        await kb.ingest(Document(doc_id=str(number), content=text) for number in range(20))
    await kb.close()

    assert commits() - before == 5  # vectors and records, twice, and the removal of the first vectors
    assert [each.summary for each in await open_base().documents() if each.doc_id.isdigit()] == ["Second."] * 20


async def test_replicas_on_one_qdrant_server_see_each_others_changes(open_base):
    with qdrant_server() as url:
        one, other = open_base(qdrant_url=url), open_base(qdrant_url=url)
        empty = await other.version()

        await one.ingest([REDIS, POSTGRES, LEAVE])
        assert other.search("5432")[0].doc_id == "postgres"
        assert other.search("holiday allowance")[0].doc_id == "leave"
        assert await other.version() == await one.version() != empty

        await other.remove("postgres")
        assert sorted(ids(one.search("5432"))) == ["leave", "redis"]
        assert other.status().embedded == 0


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
async def test_a_qdrant_server_that_refuses_is_reported_without_the_key(open_base):
    with qdrant_server(api_key="right") as url:
        assert await open_base(qdrant_url=url, qdrant_api_key="right").documents() == []
        kb = open_base(qdrant_url=url, qdrant_api_key="wrong-secret")
        kb.start()
        await until(lambda: kb.status().state == "failed")

    assert "rag.qdrant_api_key" in kb.status().error
    assert "wrong-secret" not in kb.status().error


@pytest.mark.parametrize(
    ("url", "used"),
    [
        ("https://localhost", "https://localhost:443"),
        ("http://localhost", "http://localhost:6333"),
        ("https://localhost:6333", "https://localhost:6333"),
    ],
)
def test_a_qdrant_url_gets_the_usual_port_of_its_scheme(url, used):
    from retrieval.store import Store

    with closing(Store(Settings(qdrant_url=url), None)) as store, store.qdrant() as qdrant:  # nothing is sent
        assert qdrant._client.rest_uri == used


@pytest.mark.slow
def test_an_e5_embedder_gets_the_prefixes_that_it_was_trained_with():
    from retrieval.models import Embedder

    embedder = Embedder("intfloat/e5-small-v2")
    query, passage = embedder.load().encode(["query: port", "passage: port"], normalize_embeddings=True)

    assert embedder.query("port") == pytest.approx(query, abs=1e-5)
    assert embedder.passages(["port"])[0] == pytest.approx(passage, abs=1e-5)
    assert embedder.identity() != Embedder(embedder.name, passage_prefix="").identity()


@pytest.mark.slow
async def test_a_kill_between_making_a_collection_and_its_index_does_no_harm(open_base, monkeypatch):
    def killed(*args, **options):
        raise KnowledgeError("killed")

    with qdrant_server() as url:
        before = open_base(qdrant_url=url)
        await before.documents()
        with monkeypatch.context() as patch:
            patch.setattr("qdrant_client.QdrantClient.create_payload_index", killed)
            with pytest.raises(KnowledgeError, match="killed"):
                await before.ingest([REDIS])

        after = open_base(qdrant_url=url)
        assert await after.documents() == []
        await after.ingest([REDIS])
        assert ids(after.search("port")) == ["redis"]


@pytest.mark.slow
async def test_a_qdrant_server_that_is_too_old_is_refused(open_base, caplog):
    with qdrant_server(version="1.18.3") as url, pytest.raises(KnowledgeError, match=r"is Qdrant 1\.18\. .* 1\.19"):
        await open_base(qdrant_url=url).documents()
    with qdrant_server(version="2.0.0-dev") as url:
        assert await open_base(qdrant_url=url).documents() == []
    assert "does not give its version" not in caplog.text

    with qdrant_server(version=None) as url:
        assert await open_base(qdrant_url=url).documents() == []
    assert "does not give its version" in caplog.text
