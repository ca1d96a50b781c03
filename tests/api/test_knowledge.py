import pytest

from gateway.errors import ConfigError
from tests.retrieval.qdrant_server import qdrant_server
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, pdf
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import assistant, user
from tests.support.model import call, fail, say

pytestmark = pytest.mark.slow

DOCUMENTS, SEARCH = "/api/knowledge/documents", "/api/knowledge/search"
ON = {"enabled": True}


@pytest.fixture(autouse=True)
def rag_extra():
    needs.module("sentence_transformers")


def add(gateway, *documents):
    given = [{"doc_id": each.doc_id, "title": each.title, "content": each.content} for each in documents]
    return gateway.api("POST", DOCUMENTS, {"documents": given})


def found(gateway, query, **more):
    return [result["doc_id"] for result in gateway.api("POST", SEARCH, {"query": query, **more})["results"]]


def status(gateway):
    return gateway.api("GET", "/api/knowledge/status")


def test_a_folder_is_the_whole_set_up_and_the_model_can_cite_it(serve, model, tmp_path):
    (tmp_path / "knowledge").mkdir()
    (tmp_path / "knowledge/manual.pdf").write_bytes(pdf("Safety first.", "Oil the chain weekly."))
    (tmp_path / "knowledge/scan.pdf").write_bytes(pdf(""))
    gateway = serve()
    eventually(lambda: status(gateway)["state"] == "ready", 200)
    model.will(call("knowledge_search", query="chain care"), say("Weekly."))

    reply = gateway.chat("How often is the chain oiled?", mode="auto")

    [hit] = reply.results[0]["data"]["results"]
    assert (hit["doc_id"], hit["title"], hit["page"]) == ("manual.pdf", "manual", 2)
    assert "Oil the chain weekly." in model.last.texts[-1]
    assert status(gateway)["unreadable"]["scan.pdf"] == "it has no text"


def test_the_first_search_waits_for_the_folder(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("retrieval.base.PATIENCE_SECONDS", 200)
    (tmp_path / "knowledge").mkdir()
    (tmp_path / "knowledge/leave.md").write_text(LEAVE.content)

    reply = serve().api("POST", SEARCH, {"query": "holiday"})

    assert ([result["doc_id"] for result in reply["results"]], "note" in reply) == (["leave.md"], False)


def test_a_search_says_when_indexing_has_failed(serve, tmp_path):
    for name in ("knowledge", "no-model"):
        (tmp_path / name).mkdir()
    (tmp_path / "knowledge/leave.md").write_text(LEAVE.content)
    gateway = serve(rag={"embedder": tmp_path / "no-model"})
    eventually(lambda: status(gateway)["state"] == "failed", 200)

    by_route = gateway.api("POST", SEARCH, {"query": "holiday"})
    by_tool = gateway.call_tool("knowledge_search", {"query": "holiday"})["result"]["data"]

    assert by_route == by_tool
    assert (by_route["results"], by_route["note"].startswith("Indexing has failed")) == ([], True)


def test_without_a_folder_there_is_no_tool_and_the_routes_say_how_to_get_one(gateway):
    response = gateway.http.post(SEARCH, json={"query": "port"})

    assert (response.status_code, response.json()["error"]["code"]) == (404, "knowledge_off")
    assert "knowledge_search" not in gateway.http.get("/api/tools").text


def test_documents_are_added_listed_found_and_removed_and_outlive_a_restart(serve):
    gateway = serve(rag=ON)
    add(gateway, REDIS, POSTGRES, LEAVE)
    assert found(gateway, "holiday allowance", top_k=1) == ["leave"]
    gateway.api("DELETE", f"{DOCUMENTS}/postgres")
    gateway.stop()

    gateway = serve(rag=ON)
    first = gateway.api("GET", DOCUMENTS, params={"limit": 1})
    second = gateway.api("GET", DOCUMENTS, params={"limit": 1, "after": first["next"]})

    assert [page["documents"][0]["doc_id"] for page in (first, second)] == ["leave", "redis"]
    assert second["next"] is None
    assert found(gateway, "port") == ["redis", "leave"]
    assert status(gateway)["embedded"] == 0
    assert gateway.http.delete(f"{DOCUMENTS}/postgres").status_code == 404


def test_an_id_may_be_a_path_or_a_url(serve):
    gateway = serve(rag=ON)
    ids = ["ops/假期.md", "https://example.com/a/?b"]
    gateway.api("POST", DOCUMENTS, {"documents": [{"doc_id": each, "content": "Text."} for each in ids]})

    assert gateway.api("GET", f"{DOCUMENTS}/{ids[0]}")["chunks"][0]["markdown"] == "Text."
    gateway.api("DELETE", f"{DOCUMENTS}/{ids[0]}")
    gateway.api("DELETE", DOCUMENTS, params={"doc_id": ids[1]})

    assert gateway.api("GET", DOCUMENTS)["documents"] == []


def test_an_upload_names_what_it_cannot_read_and_takes_the_rest(serve):
    gateway = serve(rag=ON)
    locked = ("file", ("locked.pdf", pdf("Secret", password="pw")))

    reply = gateway.api("POST", DOCUMENTS, files=[locked, ("other", ("假期.md", LEAVE.content.encode()))])
    refused = gateway.http.post(DOCUMENTS, files=[locked])

    assert "password" in reply["unreadable"]["locked.pdf"]
    assert found(gateway, "vacation") == ["假期.md"]
    assert refused.status_code == 400
    assert "locked.pdf: it has a password" in refused.text


def test_bad_requests_are_refused_with_their_cause_and_add_nothing(serve):
    gateway = serve(rag=ON, limits={"upload_bytes": 2000})
    form = {"content-type": "multipart/form-data; boundary=x"}
    half_good = [{"doc_id": "a", "content": "Text."}, {"doc_id": "b", "content": " "}]

    for path, request, code, cause in [
        (DOCUMENTS, {"json": {"documents": half_good}}, 400, "'b' has no content"),
        (DOCUMENTS, {"json": {"documents": [{"content": "Text."}]}}, 400, "doc_id"),
        (DOCUMENTS, {"content": b"junk", "headers": form}, 400, "multipart"),
        (DOCUMENTS, {"content": b"junk", "headers": {"content-type": "multipart/form-data"}}, 400, "multipart"),
        (DOCUMENTS, {"files": {"file": (None, b"Text.")}}, 400, "no file"),
        (DOCUMENTS, {"files": {"file": ("a.txt", b"x" * 3000)}}, 413, "upload_bytes"),
        (SEARCH, {"json": {"query": " "}}, 400, "query"),
        (SEARCH, {"json": {"query": "a", "top_k": 0}}, 400, "top_k"),
    ]:
        response = gateway.http.post(path, **request)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (code, True), response.text
    assert gateway.api("GET", DOCUMENTS)["documents"] == []


def test_only_an_admin_manages_documents_and_searching_needs_the_tool(serve):
    keys = [
        {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
        {"name": "web", "key": "web-secret-for-tests", "tools": ["knowledge_*"]},
        {"name": "sums", "key": "sums-secret-for-tests", "tools": ["calculator"]},
    ]
    admin = serve(rag=ON, keys=keys)
    web, sums = admin.using("web-secret-for-tests"), admin.using("sums-secret-for-tests")
    admin.api("POST", DOCUMENTS, {"documents": [{"doc_id": "a", "content": "The key is admin-secret-for-tests."}]})
    barred = web.using(web.create_session(allowed_tools=[])["token"])
    pinned = web.using(web.create_session(model="agent")["token"])

    answer = web.http.post(SEARCH, json={"query": "key"})

    assert "The key is" in answer.text
    assert "admin-secret-for-tests" not in answer.text
    assert [each.http.post(SEARCH, json={"query": "key"}).status_code for each in (sums, barred, pinned)] == [403] * 3
    managing = [("POST", ""), ("GET", ""), ("GET", "/a"), ("DELETE", "/a"), ("DELETE", "?doc_id=a")]
    assert {web.http.request(method, DOCUMENTS + path).status_code for method, path in managing} == {403}
    assert web.http.get("/api/knowledge/status").status_code == 403


def test_a_document_whose_id_is_a_url_is_read_and_removed_by_its_encoded_path(serve):
    gateway = serve(rag=ON)
    gateway.api("POST", DOCUMENTS, {"documents": [{"doc_id": "https://wiki.test/a%20b/", "content": "Oil the chain."}]})
    path = f"{DOCUMENTS}/https%3A%2F%2Fwiki.test%2Fa%2520b%2F"

    assert gateway.api("GET", path)["doc_id"] == "https://wiki.test/a%20b/"
    assert gateway.api("DELETE", path)["deleted"]
    assert gateway.api("GET", DOCUMENTS)["documents"] == []


def test_the_search_route_is_no_way_round_an_approval(serve):
    gateway = serve(
        rag=ON, keys=[{"name": "web", "key": "web-secret-for-tests"}], tools={"knowledge_search": {"approval": True}}
    )

    response = gateway.http.post(SEARCH, json={"query": "port"})

    assert (response.status_code, "needs approval" in response.text) == (403, True)


@pytest.mark.slow
def test_the_search_route_is_no_way_round_a_deny_rule(serve):
    gateway = serve(rag=ON, tools={"knowledge_search": {"deny": "arguments.query.contains('salary')"}})
    add(gateway, REDIS)

    statuses = [gateway.http.post(SEARCH, json={"query": query}).status_code for query in ("salary", "port")]

    assert statuses == [403, 200]


def test_the_cache_follows_changes_to_the_index(serve):
    gateway = serve(rag=ON)
    add(gateway, REDIS)

    def search():
        reply = gateway.call_tool("knowledge_search", {"query": "database port"})
        return reply["metadata"]["cached"], reply["result"]["data"]["results"][0]["doc_id"]

    assert [search(), search()] == [(False, "redis"), (True, "redis")]
    add(gateway, POSTGRES)
    assert search() == (False, "postgres")


@pytest.mark.parametrize(("rewritten", "best"), [(say("Postgres port"), "postgres"), (fail(500), "redis")])
def test_a_follow_up_is_rewritten_by_the_light_model_or_else_used_as_it_is(serve, model, new_model, rewritten, best):
    light = new_model()
    upstreams = [
        {"name": "light", "base_url": light.url, "models": ["light"], "retries": 0},
        {"name": "main", "base_url": model.url},
    ]
    gateway = serve(rag=ON | {"rewrite_model": "light"}, upstreams=upstreams)
    add(gateway, REDIS, POSTGRES)
    model.will(call("knowledge_search", query="the port that it listens on"), say("Found."))
    light.will(rewritten)

    reply = gateway.chat([user("What is Postgres?"), assistant("A database."), user("and its port?")], mode="auto")

    assert reply.results[0]["data"]["results"][0]["doc_id"] == best
    assert "What is Postgres?" in light.last.texts[-1]


def test_a_rewrite_model_that_nobody_serves_stops_start_up(serve):
    with pytest.raises(ConfigError, match=r"rag\.rewrite_model"):
        serve(rag=ON | {"rewrite_model": "light"}, upstream={"models": ["test-model"]})


def test_readiness_and_chat_do_not_wait_for_indexing(serve, model, tmp_path):
    (tmp_path / "knowledge").mkdir()
    for number in range(1000):
        (tmp_path / f"knowledge/{number}.txt").write_text(filler(60, f"depot {number}"))
    gateway = serve()
    model.will(say("Hello."))
    eventually(lambda: status(gateway)["done"], 200)

    assert gateway.http.get("/ready").status_code == 200
    assert gateway.chat("Hi").text == "Hello."
    assert (status(gateway)["state"], status(gateway)["total"]) == ("indexing", 1000)


def test_replicas_share_a_base_through_qdrant_and_its_absence_is_a_503(serve):
    with qdrant_server() as url:
        one, other = serve(rag=ON | {"qdrant_url": url}), serve(rag=ON | {"qdrant_url": url})
        add(one, REDIS, POSTGRES)
        assert found(other, "5432", top_k=1) == ["postgres"]

    response = other.http.post(SEARCH, json={"query": "5432"})

    assert (response.status_code, "rag.qdrant_url" in response.text) == (503, True)
