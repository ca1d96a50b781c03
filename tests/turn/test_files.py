"""Images and files, from tools to the model and the user, and from the user to tools."""

import base64
import json
import time

import pytest

from gateway import Attachment, ToolResult, tool
from tests.support.apis import in_every_api
from tests.support.gateways import user
from tests.support.model import call, fail, say

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20
ENCODED = base64.b64encode(PNG).decode()
KEYS = [{"name": "web", "key": "web-secret-for-tests"}]


@tool(cache=True, cache_scope="global")
def report() -> ToolResult:
    page = Attachment(b"<script>alert(1)</script>", name="100% café #1.html")
    return ToolResult(data="Made.", attachments=[Attachment(PNG, "image/jpeg", "plot.png"), page])


@tool
def photo() -> bytes:
    return PNG


def attached(name, content):
    data = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
    return {"type": "file", "file": {"filename": name, "file_data": data}}


@in_every_api
def test_an_image_reaches_the_model_as_one_and_a_model_that_refuses_it_gets_its_path(serve, model, api):
    model.strict = False
    refusal = fail(400, "This model does not support image input.")
    model.will(call("report") + call("calculator", expression="1"), refusal, say("Done."))

    reply = serve(report).chat("Go", mode="auto")

    shown, blind = (request.native for request in model.requests[1:])
    url = f"data:image/png;base64,{ENCODED}"
    if api == "chat":
        assert [each["role"] for each in shown["messages"]][-3:] == ["tool", "tool", "user"]
        assert shown["messages"][-1]["content"][1] == {"type": "image_url", "image_url": {"url": url}}
    elif api == "responses":
        assert shown["input"][-2]["output"][1]["image_url"] == url
    else:
        source = shown["messages"][-1]["content"][0]["content"][1]["source"]
        assert source == {"type": "base64", "media_type": "image/png", "data": ENCODED}
    assert ENCODED not in json.dumps([blind, reply.body])
    assert all(words in json.dumps(blind) for words in ("plot.png", "cannot be shown"))


def test_plain_bytes_are_an_attachment_and_a_strict_template_gets_them_too(serve, model):
    model.will(call("photo"), say("A cat."))

    [ran] = serve(photo).chat("Go", mode="auto").gateway["tool_results"]

    assert model.faults.pop().endswith("straight after a tool message")
    assert model.last.roles[-3:] == ["tool", "assistant", "user"]
    assert model.last.raw.count(ENCODED.encode()) == 1
    assert (ran["result"]["data"], ran["formatted"]) == (f"base64:{ENCODED}", "5,128 bytes")


def test_file_read_shows_an_image_and_file_write_lists_its_file(gateway, model):
    model.strict = False
    gateway.http.put("/api/sessions/s1/files/scan.dat", content=PNG)
    model.will(call("file_read", path="scan.dat") + call("file_write", path="a.md", content="Hi"), say("Done."))

    [made] = gateway.chat("Go", mode="auto", session="s1").gateway["files"]

    assert ENCODED in model.last.texts[-1][1]["image_url"]["url"]
    assert (made["path"], made["media_type"], made["size"]) == ("a.md", "text/markdown", 2)


def test_a_link_needs_no_key_serves_one_file_and_never_as_a_page(serve, model, streamed):
    model.strict = False
    gateway = serve(report, keys=KEYS)
    browser = gateway.using(None).http
    model.will(call("report"), say("Done."))

    plot, page = gateway.chat("Go", mode="auto", session="s1", stream=streamed).gateway["files"]

    assert plot | {"url": ""} == {"path": "plot.png", "media_type": "image/png", "size": len(PNG), "url": ""}
    assert plot["url"].startswith(gateway.url)
    image, download = browser.get(plot["url"]), browser.get(page["url"])
    assert (image.content, image.headers["content-type"]) == (PNG, "image/png")
    assert (download.text[:8], download.headers["content-type"]) == ("<script>", "application/octet-stream")
    assert download.headers["content-disposition"].startswith("attachment")
    other_file = page["url"].partition("?")[0] + "?" + plot["url"].partition("?")[2]
    for changed in (other_file, plot["url"].replace("ticket=gAAAAA", "ticket=gAAAAB"), plot["url"].partition("?")[0]):
        assert browser.get(changed).status_code == 403
    gateway.api("DELETE", "/api/sessions/s1")
    assert browser.get(plot["url"]).status_code == 404


def test_a_link_expires(serve, monkeypatch):
    gateway = serve(report, public_url="https://ai.example.com/gw/")
    url = gateway.call_tool("report")["files"][0]["url"].removeprefix("https://ai.example.com/gw")
    assert gateway.http.get(url).is_success

    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86402)

    assert gateway.http.get(url).json()["error"]["code"] == "link_expired"


def test_a_cached_attachment_lands_in_each_workspace_and_replaces_nothing(serve):
    gateway = serve(report)
    gateway.http.put("/api/sessions/s2/files/plot.png", content=b"mine")

    first, second = (gateway.call_tool("report", session=name) for name in ("s1", "s2"))

    assert second["metadata"]["cached"]
    assert [gateway.http.get(each["files"][0]["url"]).content for each in (first, second)] == [PNG, PNG]
    assert gateway.http.get("/api/sessions/s2/files/plot.png").content == b"mine"


def test_a_file_past_the_quota_does_not_cost_the_rest_of_the_result(serve):
    ran = serve(report, limits={"workspace_bytes": 100}).call_tool("report")

    assert (ran["result"]["data"], len(ran["files"])) == ("Made.", 1)
    assert "quota" in ran["formatted"]


@pytest.mark.parametrize("session", [None, "s1"])
def test_a_file_inside_a_request_lands_in_the_workspace(gateway, model, session):
    question = user([{"type": "text", "text": "Sum it"}, attached("C:\\data\\sales.csv", b"n\n1\n")])
    model.will(call("file_read", path="sales.csv"), say("One."), say("Yes."))

    first = gateway.chat([question], mode="auto", session=session)
    gateway.chat([question, first.message, user("Sure?")], mode="auto", session=session)

    assert first.results[0]["data"]["content"] == "n\n1\n"
    assert model.requests[0].texts == ["Sum it\n\n[Files in the workspace: sales.csv]"] == model.last.texts[:1]
    assert (len(model.last.texts), model.last.texts[-1]) == (5 if session else 3, "Sure?")


def test_a_pdf_also_goes_to_the_provider_and_bad_base64_is_refused(gateway, model):
    pdf, bad = attached("a.pdf", b"%PDF-1.7"), {"type": "file", "file": {"filename": "b.csv", "file_data": "n;1"}}
    model.will(say("Read."))

    gateway.chat([user([pdf])], mode="auto")
    refused = gateway.post_chat([bad], gateway={"mode": "auto"})

    assert model.last.texts == [[pdf, {"type": "text", "text": "[Files in the workspace: a.pdf]"}]]
    assert (refused.status_code, refused.json()["error"]["message"]) == (400, "The file_data of b.csv is not base64.")


def test_too_many_files_are_refused_before_any_is_saved(gateway):
    files = [attached(f"{number}.csv", b"n") for number in range(201)]

    refused = gateway.post_chat(files, gateway={"mode": "auto", "session_id": "s1"})

    assert (refused.status_code, "up to 200 files" in refused.text) == (413, True)
    assert gateway.api("GET", "/api/sessions/s1/files")["files"] == []


@pytest.mark.parametrize("data", ["data:text/csv,name,city", "name,city"])
def test_plain_text_is_refused_even_where_its_last_cell_could_be_base64(gateway, data):
    sent = {"type": "file", "file": {"filename": "b.csv", "file_data": data}}

    refused = gateway.post_chat([sent], gateway={"mode": "auto"})

    assert (refused.status_code, refused.json()["error"]["message"]) == (400, "The file_data of b.csv is not base64.")


def test_the_model_is_told_of_each_upload_once(gateway, model):
    model.always(say("Seen."))

    for name in ("a.csv", None, "b.csv"):
        if name:
            gateway.http.put(f"/api/sessions/s1/files/{name}", content=b"n")
        gateway.chat(f"Look at {name}", mode="auto", session="s1")

    assert [text.partition("\n\n")[2] for text in model.last.texts[::2]] == [
        "[Files in the workspace: a.csv]",
        "",
        "[Files in the workspace: b.csv]",
    ]


def test_an_upload_during_a_turn_is_told_of_in_the_next_and_the_turns_own_file_is_not(gateway, model):
    def upload_meanwhile(_):
        gateway.http.put("/api/sessions/s1/files/late.csv", content=b"n")
        return call("file_write", path="own.txt", content="")

    model.will(upload_meanwhile, say("Written."), say("Seen."))

    gateway.chat("Write", mode="auto", session="s1")
    gateway.chat("Look", mode="auto", session="s1")

    assert model.last.texts[-1] == "Look\n\n[Files in the workspace: late.csv]"
