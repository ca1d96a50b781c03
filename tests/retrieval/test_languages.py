from contextlib import nullcontext

import pytest

from retrieval import Document
from retrieval.settings import EMBEDDERS
from tests.retrieval.qdrant_server import qdrant_server
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, ids

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CANTEEN = Document(doc_id="食堂", content="员工食堂每天中午十二点开门，下午两点关门。")
PARKING = Document(doc_id="parken", content="Besucher stellen ihre Fahrzeuge in der Tiefgarage hinter dem Gebäude ab.")
REFUNDS = Document(doc_id="reembolsos", content="Devolvemos el dinero de cualquier compra en un plazo de treinta días.")


@pytest.fixture(params=["embedded", "server"])
def url(request):
    with qdrant_server() if request.param == "server" else nullcontext() as url:
        yield url


@pytest.fixture(scope="module")
def opened():
    return {}


@pytest.fixture(autouse=True)
def loaded(monkeypatch, opened):
    """The names of the embedders that the test loads. Each is read from the disk once, to save time and memory."""
    from retrieval.models import Embedder

    names = []
    read = Embedder._open

    def read_once(embedder, **options):
        names.append(embedder.name)
        if embedder.name not in opened:
            opened[embedder.name] = read(embedder, **options), dict(vars(embedder))
        model, attributes = opened[embedder.name]
        vars(embedder).update(attributes | vars(embedder))
        return model

    monkeypatch.setattr(Embedder, "_open", read_once)
    return names


async def test_a_mixed_base_needs_no_setting(url, open_base):
    before = open_base(qdrant_url=url)
    opening = Document(doc_id="office", content="The office opens at eight, and visitors sign in at the desk.")
    await before.ingest([REDIS, CANTEEN, LEAVE, PARKING, REFUNDS, opening])
    await before.close()
    kb = open_base(qdrant_url=url)
    answers = {
        "how much holiday can staff take": "leave",
        "When does the office open?": "office",
        "几点可以吃午饭": "食堂",
        "When does the canteen open?": "食堂",
        "Where do visitors park their cars?": "parken",
        "Wo kann ich mein Auto lassen?": "parken",
        "Can I get my money back?": "reembolsos",
        "6379": "redis",
    }

    assert {query: kb.search(query)[0].doc_id for query in answers} == answers
    status = kb.status()
    assert (status.embedded, status.passages, status.warnings) == (0, 6, [])


async def test_a_model_is_loaded_only_for_the_documents_that_need_it(url, open_base, loaded):
    kb = open_base(qdrant_url=url)
    await kb.ingest([REDIS, Document(doc_id="parts", content="SKU: AB-12; Qty: 3")])
    kb.search("Wo kann ich mein Auto lassen?")
    assert loaded == [EMBEDDERS["en"]]

    await kb.ingest([CANTEEN])
    await kb.remove("redis")
    await kb.remove("parts")
    await kb.close()
    loaded.clear()

    assert ids(open_base(qdrant_url=url).search("When is lunch?")) == ["食堂"]
    assert loaded == [EMBEDDERS["multilingual"]]


async def test_a_document_that_is_translated_leaves_nothing_behind(url, open_base):
    kb = open_base(qdrant_url=url)
    for content in (LEAVE.content, CANTEEN.content, REDIS.content):
        await kb.ingest([Document(doc_id="note", content=content)])

        assert [result.content for result in kb.search("食堂 vacation port")] == [content]
        assert kb.status().passages == 1


async def test_an_index_that_read_all_as_english_opens_as_it_is_and_names_what_to_add_again(url, open_base):
    before = open_base(qdrant_url=url, language="en")
    await before.ingest([REDIS, CANTEEN])
    await before.close()
    kb = open_base(qdrant_url=url)

    assert kb.search("食堂")[0].doc_id == "食堂"
    assert kb.status().embedded == 0
    assert "'食堂' does not look like English, but was indexed as English. Add it again" in kb.status().warnings[0]

    await kb.ingest([REDIS, CANTEEN])

    assert kb.search("When is lunch served?")[0].doc_id == "食堂"
    assert (kb.status().embedded, kb.status().warnings) == (1, [])


@pytest.mark.parametrize(("language", "moved"), [("en", "食堂"), ("multilingual", "leave")])
async def test_forcing_a_language_embeds_only_what_the_other_model_had(url, open_base, language, moved):
    before = open_base(qdrant_url=url)
    await before.ingest([LEAVE, CANTEEN])
    await before.close()
    kb = open_base(qdrant_url=url, language=language)

    assert moved in ids(kb.search("zzz"))  # so it has a vector
    assert (kb.status().embedded, kb.status().passages) == (1, 2)


async def test_a_new_cleaning_embeds_no_unchanged_text_in_any_language(url, open_base):
    before = open_base(qdrant_url=url)
    await before.ingest([LEAVE, CANTEEN])
    await before.close()
    kb = open_base(qdrant_url=url, clean_patterns=("absent",))

    assert ids(kb.search("When is lunch served?")) == ["食堂", "leave"]
    assert kb.status().embedded == 0


@pytest.mark.parametrize("fusion", ["score", "rrf"])
async def test_no_weak_match_is_above_the_only_document_with_a_rare_word(url, open_base, fusion):
    kb = open_base(qdrant_url=url, fusion=fusion)
    notes = ["The blue door", "A blue van", "The blue form", "Blue paint", "A blue pen", "The blue bin"]
    documents = [Document(doc_id=note, content=f"{note} was mentioned on Tuesday.") for note in notes]
    stock = Document(doc_id="stock", content=f"{filler(12)} Okonkwo signed. {filler(12)}")
    await kb.ingest([*documents, stock, POSTGRES])
    query = "Okonkwo blue Tuesday heron glacier sonata treaty batter goalkeeper"

    results = kb.search(query, top_k=8)

    assert any(result.weak for result in results)
    assert not any(result.weak for result in results[: ids(results).index("stock")])
    assert ids(kb.search(query, top_k=1)) == ids(results)[:1]
    assert [result.score for result in results] == sorted((result.score for result in results), reverse=True)


ROWS = [("Kettle", "24.5", "Steel. Holds two litres"), ("Toaster", "31", "Two slots"), ("Bicycle", "250", "Black")]
ROWS += [(f"Model {number}", str(300 - number), "In stock") for number in range(200)]


@pytest.mark.parametrize(
    ("head", "row"),
    [("| Item | Price | Notes |\n|---|---|---|\n", "| {} | {} | {} |\n"), ("", "Item: {}; Price: {}; Notes: {}\n\n")],
)
async def test_the_marked_sentence_of_a_table_is_the_row_that_matches(kb, head, row):
    rows = [row.format(*cells) for cells in ROWS]
    await kb.ingest([Document(doc_id="short", content=head + "".join(rows[:3]), collection="short")])
    await kb.ingest([Document(doc_id="long", content=head + "".join(rows), collection="long")])

    def marked(query, collection):
        return kb.search(query, collections=[collection], max_chars=1500)[0].highlight

    assert marked("What is the price of the item kettle?", "short") == rows[0].strip()
    assert marked("price of a bike", "short") == rows[2].strip()
    assert marked("toaster price", "long") == rows[1].strip()
    assert marked("price of model 170", "long") == rows[173].strip()  # 170 is the price of model 130 too


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Version 3", False),
        ("Name: Giuseppe Rossi; City: Milano\n\nName: Hans Müller; City: Berlin", False),
        ("Staphylococcus aureus vancomycin MIC", False),
        ("Filter: 5 μm", False),
        (f"{filler(20)} The office is in 北京.", False),
        ("Pracownicy mają 25 dni urlopu rocznie.", True),
        ("Karyawan mendapat cuti 25 hari setahun.", True),
        ("Сотрудники получают отпуск.", True),
        ("配置反向代理：\n\n```\nlocation / { proxy_pass http://backend; proxy_set_header Host $host; }\n```", True),
        (filler(50) + CANTEEN.content * 100, True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_english_is_told_from_other_languages(text, expected):
    from retrieval.language import is_foreign

    assert is_foreign(text) == expected
