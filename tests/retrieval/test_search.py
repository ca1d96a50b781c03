import subprocess
import sys

import pytest

from retrieval import Document, DocumentError, KnowledgeBase, KnowledgeError, load
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, ids, pdf
from tests.support import needs

pytestmark = pytest.mark.anyio


async def test_a_base_needs_no_arguments_and_finds_the_right_one_of_one_or_two():
    kb = KnowledgeBase()
    assert kb.search("anything") == []

    await kb.ingest([Document(doc_id="1", title="Nginx 配置", content="用 location 块配置过滤规则。")])
    assert ids(kb.search("Nginx 如何配置过滤规则", top_k=5)) == ["1"]

    await kb.ingest([Document(doc_id="2", title="Redis 配置", content="用 maxmemory 限制内存。")])
    assert ids(kb.search("如何配置过滤规则")) == ["1", "2"]
    assert ids(await kb.asearch("如何限制内存", top_k=1)) == ["2"]
    assert kb.status().warnings == []


@pytest.mark.parametrize("fusion", ["score", "rrf"])
async def test_documents_are_found_by_meaning_and_by_exact_words(open_base, fusion):
    kb = open_base(fusion=fusion)
    await kb.ingest([REDIS, POSTGRES, LEAVE])

    assert kb.search("how much holiday can staff take")[0].doc_id == "leave"
    assert kb.search("5432")[0].doc_id == "postgres"
    assert kb.status().warnings == []


async def test_text_beyond_the_embedders_window_is_found_by_meaning(kb):
    await kb.ingest([REDIS, Document(doc_id="long", content=f"{filler(60)}\n\n{LEAVE.content}")])

    [result] = kb.search("holiday allowance", top_k=1, max_chars=1200)

    assert LEAVE.content in result.content
    assert result.content.startswith("[…]")


async def test_a_long_document_is_chunked_and_comes_back_whole_with_no_repeats(open_base):
    kb = open_base(short_threshold=600, chunk_size=500, chunk_overlap=150)
    await kb.ingest(
        [Document(doc_id="long", title="Stock", content=filler(30)), Document(doc_id="short", content=filler(9))]
    )

    chunks = await kb.chunks("long")

    assert len(await kb.chunks("short")) == 1
    assert sum(len(chunk.markdown) for chunk in chunks) > len(filler(30))
    assert all(c.title == "Stock" and c.summary.startswith("Shelf 0") and "warehouse" in c.keywords for c in chunks)
    assert kb.search("shelf 27")[0].content == filler(30)


async def test_a_tight_budget_goes_to_the_best_passage_of_each_document(kb):
    facts = {"a": "The north vault opens with code 1111.", "b": "The south vault opens with code 2222."}
    await kb.ingest(Document(doc_id=i, content=f"{filler(30)} {fact} {filler(30)}") for i, fact in facts.items())

    results = kb.search("vault code", max_chars=2600)

    assert {result.doc_id: facts[result.doc_id] in result.content for result in results} == {"a": True, "b": True}
    assert sum(len(result.markdown) for result in results) <= 2600


async def test_results_carry_the_page_or_the_heading(kb):
    guide = "# Guide\n\nWelcome.\n\n## Parking\n\nUse **level 2**.\n\n## Lunch\n\nThe canteen opens at noon."
    await kb.ingest(
        [*load("m.pdf", pdf("Safety first.", "", "Oil the chain weekly.")), Document(doc_id="g", content=guide)]
    )

    manual, parking = kb.search("chain oil")[0], kb.search("where to park")[0]

    assert (manual.title, manual.page) == ("m", 3)
    assert "[page 3]\n" in manual.markdown
    assert (parking.title, parking.heading, parking.markdown) == ("Guide", "Parking", guide)
    assert "Parking\n\nUse level 2." in parking.content


@pytest.mark.parametrize(
    "bad",
    [
        Document(doc_id=" ", content="x"),
        Document(doc_id="x", content=" "),
        Document(doc_id="x", content="\ud800"),
        REDIS,
    ],
)
async def test_one_invalid_document_stops_the_whole_batch(kb, bad):
    with pytest.raises(DocumentError):
        await kb.ingest([REDIS, bad])

    assert await kb.documents() == []


async def test_the_reranker_reads_what_keywords_miss(open_base):
    question = "How many people live in Berlin?"
    texts = {
        "bait": "Many people live for the music of Berlin, and many people live in clubs.",
        "answer": "Berlin has a population of 3.7 million registered inhabitants.",
    }
    documents = [Document(doc_id=doc_id, title="Berlin", content=text) for doc_id, text in texts.items()]
    without, reranked = open_base(path=None), open_base(path=None, rerank=True)
    await without.ingest(documents)
    await reranked.ingest(documents)

    assert ids(without.search(question)) == ["bait", "answer"]
    assert ids(reranked.search(question, top_k=1)) == ["answer"]


@pytest.mark.slow
async def test_the_multilingual_models_find_chinese_from_english(open_base):
    kb = open_base(language="multilingual", rerank=True)
    await kb.ingest([REDIS, Document(doc_id="假期", content="员工每年有二十五天带薪假期。")])

    assert kb.search("how much holiday can staff take")[0].doc_id == "假期"
    assert kb.status().warnings == []


async def test_a_model_that_cannot_be_loaded_is_named(open_base, tmp_path):
    (tmp_path / "empty").mkdir()

    with pytest.raises(KnowledgeError, match=r"check rag\.embedder"):
        await open_base(embedder=str(tmp_path / "empty")).ingest([REDIS])


def test_without_the_extra_importing_is_light_and_using_says_what_to_install():
    script = (
        "import sys; sys.modules['qdrant_client'] = None; import retrieval;"
        "assert not {'numpy', 'torch', 'bs4'} & sys.modules.keys(); retrieval.KnowledgeBase()"
    )

    run = subprocess.run([sys.executable, "-c", script], cwd=needs.ROOT, capture_output=True, text=True)

    assert 'pip install ".[rag]"' in run.stderr
