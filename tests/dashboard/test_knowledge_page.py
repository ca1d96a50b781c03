"""The knowledge page as a person uses it, in Chromium."""

import os

import pytest

from tests.dashboard.pages import Page
from tests.retrieval.samples import filler, pdf, saved_by_libreoffice
from tests.support import needs

pytestmark = pytest.mark.slow

INDEXED = {"timeout": 240_000}


@pytest.fixture
def expect(chromium):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def open_page(serve, new_page):
    needs.module("sentence_transformers")
    return lambda rag=None, **settings: new_page(
        f"{serve(rag={'enabled': True, **(rag or {})}, **settings).url}/dashboard/knowledge"
    )


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload(page, files):
    chosen = [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    page.get_by_label("Files").set_input_files(chosen)
    press(page, "Upload")


def choose_new(page, collection):
    page.get_by_label("Collection", exact=True).select_option(label="A new collection…")
    page.get_by_label("The new collection's name").fill(collection)


def test_a_document_is_uploaded_replaced_found_and_removed(open_page, expect):
    page = open_page()
    text = b"# Returns\n\nA kettle can be sent back within thirty days. `<b id=injected>`"
    choose_new(page, "shop")

    upload(page, {"returns.md": b"A draft."})
    expect(page.locator("#upload .good")).to_have_text("Added 1 document to shop.", **INDEXED)
    upload(page, {"returns.md": text})
    expect(page.locator("#upload .good").first).to_have_text("Replaced 1 document in shop.", **INDEXED)
    page.get_by_label("Search in").select_option("shop")
    page.get_by_label("Question").fill("How long do I have to return a kettle?")
    press(page, "Search")

    expect(page.locator(".hit")).to_contain_text("thirty days")
    assert page.locator("#injected").count() == 0
    page.get_by_label("Filter documents").fill("nothing like it")
    page.keyboard.press("Enter")
    expect(page.locator("#documents")).to_contain_text("No document matches")
    expect(page.locator(".hit")).to_contain_text("thirty days")
    expect(page.get_by_label("Question")).to_have_value("How long do I have to return a kettle?")
    press(page, "Show them all")
    press(page, "Remove returns.md")
    press(page, "Confirm")
    expect(page.locator("#documents")).to_contain_text("There are no documents yet")
    expect(page.locator("#toasts")).to_contain_text("Removed returns.md from shop.")
    expect(page.locator(".hit")).to_have_count(0)


def test_a_correction_does_not_land_in_another_collection_unasked(open_page, expect):
    page = open_page()
    choose_new(page, "hr")
    upload(page, {"pay.md": b"Pay day is the 25th."})
    expect(page.locator("#upload .good")).to_be_visible(**INDEXED)
    page.goto(page.url)
    collection = page.get_by_label("Collection", exact=True)
    expect(collection).to_have_value("")
    assert not page.evaluate("document.getElementById('upload').collection.checkValidity()")

    collection.select_option("default")
    upload(page, {"pay.md": b"Pay day is the 28th."})

    expect(page.get_by_role("dialog")).to_contain_text("pay.md is already in hr. Upload to default all the same?")
    press(page, "Cancel")
    expect(page.locator("#upload .outcome")).to_have_text("pay.md, for default: not uploaded.")
    collection.select_option("hr")
    upload(page, {"pay.md": b"Pay day is the 28th."})
    expect(page.locator("#upload .good")).to_have_text("Replaced 1 document in hr.", **INDEXED)
    expect(page.locator("#documents tbody tr")).to_have_count(1)
    collection.select_option("default")
    upload(page, {"pay.md": b"Ask your manager."})
    press(page, "Confirm")
    expect(page.locator("#documents tbody tr")).to_have_count(2, **INDEXED)


def test_every_refused_file_is_listed_with_its_cause_after_a_reload(open_page, expect):
    page = open_page(limits={"upload_bytes": 40_000})
    files = {f"bad-{number}.txt": b"a\0b" for number in range(27)}

    upload(page, files | {"huge.txt": b"x " * 30_000, "blank.docx": b""})
    expect(page.locator("#upload")).to_contain_text("Not added to default. huge.txt: it is too large", **INDEXED)
    page.reload()

    expect(page.locator("#troubles .notice")).to_have_count(29)
    for cause in ("bad-9.txt: it is not text", "huge.txt: it is too large", "blank.docx: it is empty"):
        expect(page.locator("#troubles")).to_contain_text(cause)


def test_a_citation_of_a_changed_document_opens_as_a_sentence(serve, new_page):
    needs.module("sentence_transformers")
    gateway = serve(rag={"enabled": True})

    def store(text):
        gateway.api("POST", "/api/knowledge/documents", {"documents": [{"doc_id": "pay", "content": text}]})

    store("Pay day is the 25th.")
    [found] = gateway.api("POST", "/api/knowledge/search", {"query": "pay day"})["results"]
    link = f"{gateway.url}/api/knowledge/passages/{found['label']}?doc_id=pay"
    store("Pay day is the 28th.")

    told = new_page(link).locator("body").inner_text()

    assert told.strip() == "There is no such passage. Its document may have been changed or removed."
    assert gateway.http.get(link).json()["error"]["code"] == "passage_not_found"
    assert new_page(f"{gateway.url}/passages?ticket=cut").locator("body").inner_text().startswith("This link is not")


def test_each_file_that_cannot_be_taken_is_named_and_the_rest_are_kept(open_page, expect, tmp_path):
    page = open_page(limits={"upload_bytes": 20_000})
    edited = tmp_path / "edited.md"
    edited.write_text("First.")
    page.get_by_label("Files").set_input_files(edited)
    page.evaluate("document.querySelector('[type=file]').files[0].size")
    edited.write_text("Second, and longer.")
    os.utime(edited, (0, 0))

    press(page, "Upload")
    expect(page.locator("#upload")).to_contain_text("edited.md: it has been changed")
    files = {"huge.txt": b"x " * 20_000, "c.pdf": saved_by_libreoffice("contract.pdf"), "b.txt": filler(200).encode()}
    upload(page, files | {"broken.pdf": b"no PDF"})

    expect(page.locator("#upload .good")).to_have_text("Added 2 documents to default.", **INDEXED)
    for message in ("huge.txt: it is too large", "broken.pdf: it is damaged", "c.pdf: text was read by OCR"):
        expect(page.locator("#upload")).to_contain_text(message)


def test_uploads_queue_and_finish_while_the_page_is_left(open_page, expect):
    page = open_page()

    upload(page, {"long.txt": filler(1500).encode(), "broken.pdf": b"no PDF"})
    upload(page, {"short.md": b"Short."})
    expect(page.locator("#upload")).not_to_contain_text("queued")
    page.reload()

    page.wait_for_function("() => document.querySelector('progress')?.value > 0.01", **INDEXED)
    expect(page.locator("#documents tbody tr")).to_have_count(2, **INDEXED)
    expect(page.locator("#progress")).to_contain_text("broken.pdf: it is damaged", **INDEXED)
    press(page, "Dismiss broken.pdf")
    expect(page.locator("#progress")).not_to_contain_text("broken.pdf")


def test_the_sentence_that_was_found_is_marked_and_in_view(open_page, expect):
    page = open_page()
    fact = "The vault opens with code 4471."
    upload(page, {"stock.pdf": pdf(*[filler(12)] * 7, f"{filler(12)} {fact} {filler(3)}", filler(12))})
    expect(page.locator("#upload .good")).to_be_visible(**INDEXED)

    page.get_by_label("Question").fill("vault code")
    press(page, "Search")

    expect(page.locator(".hit mark")).to_have_text(fact)
    expect(page.locator(".hit .note")).to_contain_text("page 8")
    expect(page.locator(".hit mark")).to_be_in_viewport(ratio=1)


def test_the_state_says_when_the_embedder_cannot_be_loaded(open_page, expect, tmp_path):
    (tmp_path / "no-model").mkdir()

    page = open_page({"embedder": tmp_path / "no-model"})

    expect(page.locator("#progress")).to_contain_text("Failed", **INDEXED)
    expect(page.locator("#progress .bad")).to_contain_text("rag.embedder")


def test_an_upload_that_would_gain_from_being_sent_again_is_marked(serve, monkeypatch):
    needs.module("sentence_transformers")
    gateway = serve(rag={"enabled": True})
    with monkeypatch.context() as earlier:
        earlier.setattr("retrieval.loaders.READING", 0)
        gateway.http.post("/api/knowledge/documents", files={"file": ("menu.html", b"<p>Satay</p>")})

    page = Page(gateway, "/knowledge")

    assert page.texts("#documents .badge") == ["upload it again"]
    assert "would gain from being sent again" in page.texts("#troubles")[0]
