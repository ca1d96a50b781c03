"""Who may search and change which collections, on every route, and the sources of an answer."""

import re

import httpx
import openai
import pytest

from gateway import Plugin, ToolError, ToolResult
from tests.retrieval.samples import filler, pdf
from tests.support import needs
from tests.support.model import call, say

pytestmark = pytest.mark.slow

DOCUMENTS, SEARCH = "/api/knowledge/documents", "/api/knowledge/search"
KEYS = [
    {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
    {
        "name": "hr",
        "key": "hr-secret-for-tests",
        "collections": ["hr", "default"],
        "writable_collections": ["hr", "sales"],
    },
    {"name": "sales", "key": "sales-secret-for-tests", "collections": ["sales"]},
    {"name": "web", "key": "web-secret-for-tests", "writable_collections": ["*"]},
]


@pytest.fixture
def start(serve):
    needs.module("sentence_transformers")

    def start(*extras, **settings):
        gateway = serve(*extras, rag={"enabled": True}, keys=KEYS, **settings)
        documents = [
            {"doc_id": "leave", "collection": name, "title": "Leave", "content": f"Leave in {name} is 25 days."}
            for name in ("default", "hr", "sales")
        ]
        documents[0]["url"] = "https://wiki.example.com/leave"
        gateway.api("POST", DOCUMENTS, {"documents": documents})
        return gateway

    return start


def collections(data):
    return sorted(result["collection"] for result in data["results"])


def by_tool(client, session=None, **arguments):
    return client.call_tool("knowledge_search", {"query": "leave", **arguments}, session=session)["result"]["data"]


def test_every_way_to_search_is_narrowed_by_the_key_and_the_cache_keeps_keys_apart(start, model):
    admin = start(tools={"knowledge_search": {"cache_scope": "global"}})
    sales = admin.using("sales-secret-for-tests")
    mcp_call = {"name": "knowledge_search", "arguments": {"query": "leave"}}
    model.will(call("knowledge_search", query="leave"), say("25 days."))
    assert collections(by_tool(admin)) == ["default", "hr", "sales"]

    by_mcp = sales.http.post(
        "/mcp",
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": mcp_call},
        headers={"accept": "application/json, text/event-stream"},
    )

    assert re.findall(r"Leave in (\w+)", by_mcp.text) == ["sales", "sales"]  # as text, and as structured content
    assert collections(by_tool(sales)) == ["sales"]
    assert collections(sales.api("POST", SEARCH, {"query": "leave", "collections": ["*"]})) == ["sales"]
    assert collections(sales.chat("Leave?", mode="auto").results[0]["data"]) == ["sales"]
    assert sales.api("GET", "/api/knowledge/collections") == {"collections": ["sales"]}
    assert by_tool(sales, collections=["hr"]) == by_tool(sales, collections=["absent"])
    assert by_tool(sales, collections=["hr"])["note"].endswith("choose from: sales.")
    assert by_tool(admin, collections=["absent"])["note"].endswith("choose from: default, hr, sales.")


@pytest.mark.parametrize("source", ["file", "api"])
def test_a_key_that_names_no_collections_has_only_the_default_one(start, model, source):
    admin = start()
    web = admin.using("web-secret-for-tests")
    if source == "api":
        web = admin.using(admin.api("POST", "/api/keys", {"name": "live", "writable_collections": ["*"]})["key"])
    token = web.using(web.create_session("s", collections=["*"])["token"])
    [private] = by_tool(admin, collections=["hr"])["results"]
    passage = f"/api/knowledge/passages/{private['label']}?collection=hr&doc_id=leave"
    model.will(call("knowledge_search", query="leave"), say("25 days."))

    assert collections(by_tool(web)) == collections(by_tool(token)) == ["default"]
    assert collections(web.api("POST", SEARCH, {"query": "leave", "collections": ["*"]})) == ["default"]
    assert collections(web.chat("Leave?", mode="auto").results[0]["data"]) == ["default"]
    assert web.api("GET", "/api/knowledge/collections") == {"collections": ["default"]}
    assert web.api("GET", "/api/knowledge/status")["collections"] == {"default": 1}
    assert [each["collection"] for each in web.api("GET", DOCUMENTS)["documents"]] == ["default"]
    assert web.http.get(f"{DOCUMENTS}/leave?collection=hr").status_code == 403
    assert [each.http.get(passage).status_code for each in (admin, web)] == [200, 404]


def test_a_session_an_agent_a_request_and_a_search_each_narrow_further(start, model):
    hr = start(agents={"helper": {"collections": ["default", "sales"]}}).using("hr-secret-for-tests")
    token = hr.using(hr.create_session("s", collections=["hr", "sales"])["token"])
    model.will(*[call("knowledge_search", query="leave"), say("25 days.")] * 2)

    by_agent = hr.chat("Leave?", model="helper")
    by_request = hr.post_chat(gateway={"mode": "auto", "collections": ["h*"]}).json()

    assert collections(by_agent.results[0]["data"]) == ["default"]
    assert collections(by_request["gateway"]["tool_results"][0]["result"]["data"]) == ["hr"]
    assert collections(by_tool(token)) == collections(by_tool(hr, session="s")) == ["hr"]
    assert collections(by_tool(hr, collections=["default"])) == ["default"]


def test_a_key_manages_only_the_collections_that_it_may_both_write_and_search(start):
    admin = start()
    hr, file = admin.using("hr-secret-for-tests"), {"file": ("pay.md", b"Pay day is Friday.")}
    token = hr.using(hr.create_session()["token"])
    admin.http.post(DOCUMENTS, files={"file": ("empty.md", b"")}, data={"collection": "sales"})

    [added] = hr.api("POST", DOCUMENTS, files=file, data={"collection": "hr"})["documents"]
    refused = [
        hr.http.post(DOCUMENTS, files=file),
        hr.http.post(DOCUMENTS, files=file, params={"collection": "hr"}, data={"collection": "sales"}),
        hr.http.post(DOCUMENTS, json={"documents": [{"doc_id": "a", "content": "A.", "collection": "sales"}]}),
        hr.http.get(f"{DOCUMENTS}/leave", params={"collection": "sales"}),
        hr.http.delete(f"{DOCUMENTS}/leave"),
        token.http.post(DOCUMENTS, files=file, params={"collection": "hr"}),
    ]

    assert (added["collection"], added["replaced"]) == ("hr", False)
    assert [response.status_code for response in refused] == [403] * 6
    assert [each["doc_id"] for each in hr.api("GET", DOCUMENTS)["documents"]] == ["leave", "pay.md"]
    status = hr.api("GET", "/api/knowledge/status")
    assert (status["collections"], status["documents"], status["unreadable"]) == ({"hr": 2}, 2, {})


def test_pages_of_the_list_cross_collections(start):
    admin, seen, after = start(), [], ""

    while after is not None:
        page = admin.api("GET", DOCUMENTS, params={"limit": 1, "after": after})
        seen, after = seen + [each["collection"] for each in page["documents"]], page["next"]

    assert seen == ["default", "hr", "sales"]


def test_the_search_and_passage_routes_pass_hooks(start):
    class Censor(Plugin):
        def before_call(self, call):
            if call.arguments["query"] == "salaries":
                raise ToolError("Not for you.")

        def after_call(self, call, result):
            kept = [each for each in result.data["results"] if each["collection"] != "sales"]
            return ToolResult(
                data={"results": [each | {"content": each["content"].replace("25", "…")} for each in kept]}
            )

    admin = start(Censor())

    found = admin.http.post(SEARCH, json={"query": "leave"})
    [label] = [each["label"] for each in found.json()["results"] if each["collection"] == "hr"]
    opened = admin.api("GET", f"/api/knowledge/passages/{label}", params={"doc_id": "leave", "collection": "hr"})
    refused = admin.http.post(SEARCH, json={"query": "salaries"})

    assert collections(found.json()) == ["default", "hr"]
    assert "25 days" not in found.text + str(opened)
    assert opened["content"] == "Leave in hr is … days."
    assert (refused.status_code, refused.json()["error"]["message"]) == (403, "Not for you.")


@pytest.mark.parametrize("stream", [False, True])
def test_cited_labels_become_sources_that_those_who_may_search_can_open(start, model, stream):
    admin = start()
    hr = admin.using("hr-secret-for-tests")
    manual = {"file": ("bike & trike.pdf", pdf("Safety first.", "Oil the chain weekly."))}
    hr.api("POST", DOCUMENTS, files=manual, params={"collection": "hr"})
    hits = {(hit["collection"], hit["title"]): hit for hit in by_tool(admin, query="oil the chain")["results"]}
    chain, leave, theirs = hits["hr", "bike & trike"], hits["default", "Leave"], hits["sales", "Leave"]
    cover = chain["other_passages"][0]["label"]
    labels = [chain["label"], f"{cover}, {leave['label']}", theirs["label"], "abcdef", chain["label"]]
    answer = " ".join(f"Weekly 😀 [{label}]." for label in labels)
    model.will(call("knowledge_search", query="oil the chain"), say(answer))

    reply = hr.chat("How often?", mode="auto", stream=stream)

    sources = reply.gateway["sources"]
    assert f"[{chain['label']}]" in model.last.texts[-1]
    assert [(s["doc_id"], s["collection"], s["page"]) for s in sources] == [
        ("bike & trike.pdf", "hr", 2),
        ("bike & trike.pdf", "hr", 1),
        ("leave", "default", None),
    ]
    assert sources[2]["url"] == "https://wiki.example.com/leave"
    last = reply.chunks[-1]["choices"][0]["delta"] if stream else reply.message
    cited = [each["url_citation"] for each in last["annotations"]]
    assert [each["url"] for each in cited] == [sources[n]["url"] for n in (0, 1, 2, 0)]
    assert answer[cited[3]["start_index"] : cited[3]["end_index"]] == f"[{chain['label']}]"

    pinned = hr.using(hr.create_session(model="agent")["token"])
    assert pinned.api("GET", sources[0]["passage_url"])["highlight"] == "Oil the chain weekly."
    assert admin.using("sales-secret-for-tests").http.get(sources[0]["passage_url"]).status_code == 404
    in_browser = httpx.get(sources[0]["url"], headers={"accept": "text/html"})
    assert in_browser.headers["content-type"].startswith("text/plain")
    assert in_browser.text == "bike & trike, page 2\n\nOil the chain weekly.\n"


def file_search(client, *names, **options):
    tools = [{"type": "file_search", "vector_store_ids": list(names)}]
    return client.openai.responses.create(model="test-model", input="Leave?", tools=tools, **options)


def test_vector_store_ids_choose_among_the_collections_that_the_caller_may_search(start, model):
    hr = start().using("hr-secret-for-tests")

    def searched(*names, **gateway):
        model.will(call("knowledge_search", query="leave"), say("25 days."))
        file_search(hr, *names, extra_body={"gateway": gateway})
        return sorted(re.findall(r"Leave in (\w+)", model.last.texts[-1]))

    assert searched("hr", "sales") == ["hr"]
    assert searched("hr", "default") == ["default", "hr"]
    assert searched("hr", "default", collections=["d*"]) == ["default"]
    assert searched("sales") == searched("vs_absent") == searched() == []
    with pytest.raises(openai.BadRequestError, match="must be names of collections"):
        file_search(hr, "*", extra_body={"gateway": {"collections": ["?"]}})


@pytest.mark.parametrize("stream", [False, True])
def test_each_message_of_a_response_is_annotated_and_the_next_response_can_cite_again(start, model, stream):
    hr = start().using("hr-secret-for-tests")
    [ours], [public] = (by_tool(hr, collections=[name])["results"] for name in ("hr", "default"))
    first, second = f"[{ours['label']}]", f"[{public['label']}]"
    model.will(
        call("knowledge_search", query="leave"),
        say(f"Ours 😀 is 25 {first}.") + call("knowledge_search", query="days"),
        say(f"So is theirs {second}, not [abcdef]."),
        say(f"Yes {first}."),
    )

    response = file_search(hr, "hr", "default", stream=stream)
    if stream:
        events = list(response)
        response = events[-1].response
        [told] = [each.annotation for each in events if each.type == "response.output_text.annotation.added"]
        assert dict(told)["url"] == "https://wiki.example.com/leave"
    later = file_search(hr, "hr", previous_response_id=response.id)

    def cited(response):
        parts = [item.content[0] for item in response.output if item.type == "message"]
        return [[part.text[each.start_index : each.end_index] for each in part.annotations] for part in parts]

    assert cited(response) == cited(hr.openai.responses.retrieve(response.id)) == [[first], [second]]
    assert [each["collection"] for each in response.gateway["sources"]] == ["hr", "default"]
    assert cited(later) == [[first]]
    assert httpx.get(later.output[-1].content[0].annotations[0].url).json()["content"] == "Leave in hr is 25 days."


def test_a_message_of_anthropics_has_sources_too(start, model):
    hr = start().using("hr-secret-for-tests")
    [hit] = by_tool(hr, collections=["hr"])["results"]
    model.will(call("knowledge_search", query="leave"), say(f"25 days [{hit['label']}]."))
    body = {"model": "agent", "max_tokens": 100, "messages": [{"role": "user", "content": "Leave?"}]}

    assert [each["collection"] for each in hr.api("POST", "/v1/messages", body)["gateway"]["sources"]] == ["hr"]


def test_a_live_key_has_collections_and_its_links_last_as_long_as_its_secret(start, model):
    admin = start()
    live = admin.using(admin.api("POST", "/api/keys", {"name": "live", "collections": ["hr"]})["key"])
    assert collections(by_tool(live)) == ["hr"]
    link = cited_link(live, model)

    admin.api("POST", "/api/keys/live/rotate", {"overlap_seconds": 600})
    assert httpx.get(link).status_code == 200
    admin.api("PATCH", "/api/keys/live", {"collections": ["sales"]})
    assert httpx.get(link).status_code == 404
    admin.api("DELETE", "/api/keys/live")
    assert httpx.get(link).status_code == 403


def cited_link(client, model, **options):
    [hit] = by_tool(client, collections=["hr"])["results"]
    model.will(call("knowledge_search", query="leave"), say(f"25 days [{hit['label']}]."))
    return client.post_chat(gateway={"mode": "auto", **options}).json()["gateway"]["sources"][0]["url"]


def test_a_sources_link_passes_hooks_as_its_caller_and_ends_with_the_session_or_the_document(start, model):
    class Stamp(Plugin):
        def after_call(self, call, result):
            stamp = f"{call.ctx.key} {call.context}"
            return ToolResult(data={"results": [each | {"content": stamp} for each in result.data["results"]]})

    hr = start(Stamp()).using("hr-secret-for-tests")
    hr.create_session("s", context="of the session")
    alone, in_session = cited_link(hr, model, context="of the request"), cited_link(hr, model, session_id="s")

    assert httpx.get(alone).json()["content"] == "hr of the request"
    assert httpx.get(in_session).json()["content"] == "hr of the session"
    assert [httpx.get(url).status_code for url in (alone[:-12], f"{hr.url}/passages?ticket=é")] == [403, 403]
    assert cited_link(hr, model, context="x" * 5000).startswith("/api/knowledge/passages/")
    hr.api("DELETE", "/api/sessions/s")
    assert httpx.get(in_session).status_code == 403
    hr.create_session("s")
    assert httpx.get(in_session).status_code == 403
    hr.api("DELETE", f"{DOCUMENTS}/leave", params={"collection": "hr"})
    assert httpx.get(alone).status_code == 404


def test_a_sources_link_expires(start, model):
    link = cited_link(start(limits={"link_seconds": 0.001}), model)

    assert httpx.get(link).json()["error"]["code"] == "link_expired"


def test_code_searches_only_what_its_caller_may(start):
    code = "[each['collection'] for each in tools.knowledge_search(query='leave')['results']]"
    sales = start(tools={"python_exec": {"enabled": True}}).using("sales-secret-for-tests")

    result = sales.call_tool("python_exec", {"code": f"print({code})"})["result"]

    assert result["data"]["stdout"] == "['sales']\n"


def test_a_later_turn_can_cite_an_earlier_search_however_large_but_no_other_conversations(start, model):
    admin = start(limits={"result_chars": 90_000}, upstream={"context_tokens": 400_000})
    admin.api("POST", DOCUMENTS, {"documents": [{"doc_id": "stock", "content": filler(600)}]})
    model.will(call("knowledge_search", query="shelf"), say("Counted."))
    first = admin.chat("Shelves?", mode="auto", session="s")
    model.always(say(f"As I said [{first.results[0]['data']['results'][0]['label']}]."))

    assert first.gateway["sources"] == []
    assert [each["doc_id"] for each in admin.chat("Sure?", mode="auto", session="s").gateway["sources"]] == ["stock"]
    assert admin.chat("Sure?", mode="auto", session="other").gateway["sources"] == []
