"""Documents as people write them."""

import json
import re
import threading
from urllib.parse import unquote

import jsonschema_rs
import pytest

from gateway import ConfigError
from tests.support import needs
from tests.support.background import eventually
from tests.tools.sites import serving

LIST, OBJECT = ["blue", "black"], {"R": 1, "G": 2}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def takes(schema, media_type="application/json"):
    return {"post": {"requestBody": {"content": {media_type: {"schema": schema}}}}}


def names(gateway):
    return [each.name for each in gateway.kit.registry if "__" in each.name]


def test_each_style_is_written_as_the_specification_shows(described, site):
    cases = [
        ("path", "simple", False, OBJECT, "R,1,G,2"),
        ("path", "simple", True, OBJECT, "R=1,G=2"),
        ("path", "label", False, LIST, ".blue,black"),
        ("path", "label", True, LIST, ".blue.black"),
        ("path", "matrix", False, LIST, ";c=blue,black"),
        ("path", "matrix", True, OBJECT, ";R=1;G=2"),
        ("query", "form", True, True, "?c=true"),
        ("query", "form", False, LIST, "?c=blue,black"),
        ("query", "form", True, OBJECT, "?R=1&G=2"),
        ("query", "spaceDelimited", False, LIST, "?c=blue black"),
        ("query", "pipeDelimited", False, LIST, "?c=blue|black"),
        ("query", "deepObject", True, OBJECT, "?c[R]=1&c[G]=2"),
    ]
    paths = {
        f"/{number}/{'{c}' if place == 'path' else ''}": {
            "get": {"operationId": str(number)},
            "parameters": [{"name": "c", "in": place, "style": style, "explode": explode}],
        }
        for number, (place, style, explode, _, _) in enumerate(cases)
    }
    gateway = described(paths)

    for number, (*_, value, _) in enumerate(cases):
        gateway.call_tool(f"api__{number}", {"c": value})

    assert [unquote(each.path).split("/")[2] for each in site.requests] == [written for *_, written in cases]


def test_all_of_nullable_and_read_only_mean_what_they_do_in_a_request(described, site):
    base = {"properties": {"id": {"type": "integer", "readOnly": True}, "note": {"type": "string", "nullable": True}}}
    pet = {"allOf": [ref("Base"), {"required": ["id", "note"], "properties": {"parent": ref("Pet")}}]}
    gateway = described({"/pets": takes(ref("Pet"))}, {"Base": base, "Pet": pet})
    site.page("/pets", status=201, location="/pets/1")

    good, bad = (gateway.call_tool("api__post_pets", {"body": {"note": None} | more}) for more in ({}, {"parent": {}}))

    assert good["result"]["data"] == {"status": 201, "location": "/pets/1"}
    assert site.requests[0].body == '{"note":null}'
    assert '"note" is a required property' in bad["result"]["error"]
    assert '"id"' not in json.dumps(gateway.kit.registry.get("api__post_pets").describe())


def test_a_wrong_optional_value_is_explained_and_a_bound_in_quotes_holds(described):
    line = {"properties": {"units": {"type": "integer", "minimum": "1"}}}
    gateway = described({"/a": takes({"anyOf": [ref("Line"), {"type": "null"}]})}, {"Line": line})

    refused = gateway.call_tool("api__post_a", {"body": {"units": 0}})["result"]

    assert refused["error"].endswith("body.units: 0 is less than the minimum of 1")


def test_json_with_nan_or_half_a_surrogate_pair_is_still_data(described, site):
    site.page("/a", r'{"cut": "a\ud83d", "whole": "\ud83d\ude00", "mean": NaN}', content_type="application/json")

    data = described({"/a": {"get": {}}}).call_tool("api__get_a")["result"]["data"]

    assert data == {"cut": "a\ufffd", "whole": "😀", "mean": "NaN"}


def test_an_operation_that_cannot_be_used_is_left_out_alone(described, site):
    paths = {
        "/remote": takes({"$ref": f"{site.url}/pet.json"}),
        "/dangling": takes(ref("None")),
        "/mixed": takes({}, "multipart/mixed"),
        "/garbled": {"get": {"parameters": [{"in": "query"}]}},
        "/typo": takes({"type": "strnig"}),
        "/good/{id}": {"get": {}, "delete": {}},
    }
    gateway = described(paths, exclude=["delete_*"])

    assert names(gateway) == ["api__get_good_id"]
    assert reasons(gateway).keys() == {"post_remote", "post_dangling", "post_mixed", "get_garbled", "post_typo"}
    assert "only the document's own folder is read" in reasons(gateway)["post_remote"]
    assert site.requests == []


def query(name, **fields):
    return {"name": name, "in": "query", "schema": {}} | fields


def reasons(gateway):
    return {each.tool: each.reason for each in gateway.kit.registry.left_out()}


def test_an_operation_that_is_a_reference_keeps_its_id_and_its_parameters(described, site):
    shared = {
        "purge": {"operationId": "purge", "parameters": [query("before", required=True)]},
        "reset": {"operationId": "adminReset"},
        "item": {
            "parameters": [query("shop")],
            "delete": {"$ref": "#/paths/x-shared/purge", "parameters": [query("n")]},
        },
        "list": [query("status")],
    }
    paths = {
        "x-shared": shared,
        "/orders": {"$ref": "#/paths/x-shared/item", "parameters": {"$ref": "#/paths/x-shared/list"}},
        "/all": {"delete": {"$ref": "#/paths/x-shared/reset"}},
    }
    gateway = described(paths, exclude=["admin*"])

    unfiltered = gateway.call_tool("api__purge", {})["result"]
    gateway.call_tool("api__purge", {"before": "2020", "shop": "a", "status": "old", "n": 1})

    assert (names(gateway), reasons(gateway)) == (["api__purge"], {})
    assert "before" in unfiltered["error"]
    assert [(each.method, each.path) for each in site.requests] == [
        ("DELETE", "/orders?shop=a&status=old&before=2020&n=1")
    ]


def test_an_operation_that_would_lose_a_parameter_is_left_out_by_name(described):
    paths = {
        "/neighbour": {"delete": {"$ref": "purge.yaml"}},
        "/dangling": {"delete": {"$ref": "#/nowhere"}},
        "/text": {"delete": {"$ref": "#/openapi"}},
        "/circle": {"delete": {"$ref": "#/paths/~1circle/delete"}},
        "/item": {"$ref": "#/openapi"},
        "/body": {"delete": {"requestBody": {"$ref": "#/openapi"}}},
        "/bare": {"delete": {"requestBody": {"schema": {"type": "object"}}}},
        "/swagger": {"delete": {"parameters": [{"name": "filter", "in": "body"}]}},
        "/express/:id": {"delete": {"parameters": [{"name": "id", "in": "path"}]}},
        "/header": {"delete": {"parameters": [{"name": "X Shop", "in": "header", "required": True}]}},
        "/method": {"query": {}},
    }
    gateway = described(paths)

    deletes = ["neighbour", "dangling", "text", "circle", "body", "bare", "swagger", "express_id", "header"]
    assert names(gateway) == []
    assert reasons(gateway).keys() == {"/item", "query_method", *(f"delete_{name}" for name in deletes)}


def test_an_operation_whose_id_cannot_be_read_is_named_whatever_is_included(described):
    paths = {"/a": {"get": {"operationId": "listOrders"}, "put": {"$ref": "a.yaml"}, "delete": {"$ref": "b.yaml"}}}

    assert reasons(described(paths, include=["*Order*"], exclude=["put_a"])).keys() == {"delete_a"}


def test_names_that_clash_displace_no_operation_and_no_parameter(described, site):
    parameters = [query("id_query"), query("id")]
    paths = {path: {"get": {"parameters": parameters}} for path in ("/a/{id}", "/a-/{id}", "/a_/{id}")}
    gateway = described(paths)

    gateway.call_tool("api__get_a_id", {"id": "1", "id_query": "2", "id_query_query": "3"})

    assert len(names(gateway)) == 3
    assert site.requests[0].path == "/a/1?id_query=2&id=3"


@pytest.mark.parametrize("empty", [[], {}, {"status": None}])
def test_an_empty_filter_is_not_sent_as_no_filter(described, site, empty):
    optional = {"parameters": [query("ids")]}
    required = {"parameters": [query("ids", required=True)]}
    gateway = described({"/a": {"get": optional, "delete": optional}, "/b": {"get": required}})

    refused = [gateway.call_tool(name, {"ids": empty})["result"]["error"] for name in ("api__delete_a", "api__get_b")]
    refused.append(gateway.call_tool("api__get_b", {"ids": None})["result"]["error"])
    gateway.call_tool("api__get_a", {"ids": empty})

    assert all("ids" in error for error in refused)
    assert [(each.method, each.path) for each in site.requests] == [("GET", "/a")]


@pytest.mark.parametrize("empty", [[], {}, None, {"in": []}])
def test_a_write_never_loses_part_of_its_filter(described, site, empty):
    paths = {
        "/deep": {"delete": {"parameters": [query("f", required=True, style="deepObject")]}},
        "/spread": {"delete": {"parameters": [query("f")]}},
        "/matrix/{f}": {"delete": {"parameters": [{"name": "f", "in": "path", "style": "matrix", "explode": True}]}},
    }
    gateway = described(paths)

    for name in ("api__delete_deep", "api__delete_spread", "api__delete_matrix_f"):
        assert "ids" in gateway.call_tool(name, {"f": {"a": 1, "ids": empty}})["result"]["error"]
    gateway.call_tool("api__delete_deep", {"f": {"a": 0, "b": "", "ids": [False]}})

    assert [unquote(each.path) for each in site.requests] == ["/deep?f[a]=0&f[b]=&f[ids][0]=false"]


@pytest.mark.parametrize("media_type", ["application/x-www-form-urlencoded", "multipart/form-data"])
def test_a_form_never_loses_a_field(described, site, media_type):
    gateway = described({"/a": takes({"type": "object"}, media_type)})

    for body in ({"ids": []}, {"a": 1, "ids": []}, {"a": 1, "ids": None}):
        assert "ids in body is empty" in gateway.call_tool("api__post_a", {"body": body})["result"]["error"]
    gateway.call_tool("api__post_a", {"body": {"ids": [1234567]}})

    assert ["1234567" in each.body for each in site.requests] == [True]


def test_an_operation_with_a_server_of_its_own_is_not_sent_to_another(serve, site, tmp_path):
    paths = {
        "/same": {"servers": [{"url": f"{site.url}/v1/"}], "get": {}},
        "/files": {"get": {}, "post": {"servers": [{"url": f"{site.url}/uploads"}]}},
    }
    document = {"openapi": "3.1.0", "servers": [{"url": f"{site.url}/v1"}], "paths": paths}
    (tmp_path / "api.json").write_text(json.dumps(document))

    gateway = serve(openapi={"api": {"spec": "api.json"}})

    assert names(gateway) == ["api__get_same", "api__get_files"]
    assert f"{site.url}/uploads" in reasons(gateway)["post_files"]


def test_a_post_that_was_accepted_says_so_when_its_result_cannot_be_had(described, site):
    site.page("/missing", status=303, location="/orders/7")
    site.page("/large", status=303, location=site.page("/receipt", "x" * 101))
    site.page("/direct", "x" * 101, status=201)
    site.page("/found", status=302, location="/orders/7")
    site.page("/fine", status=303, location=site.page("/order", '{"id": 7}', content_type="application/json"))
    gateway = described({"/{to}": {"post": {}}}, max_bytes=100)

    def post(to):
        return gateway.call_tool("api__post_to", {"to": to})["result"]

    assert post("missing")["data"] == {
        "status": 303,
        "location": "/orders/7",
        "note": "The POST was accepted (HTTP 303), so do not send it again. "
        f"Following the redirect failed: HTTP 404 from {site.url}/orders/7.",
    }
    assert post("large")["error"].startswith("The POST was accepted")
    assert post("direct")["error"].startswith("The POST was accepted")
    assert "may have been accepted" in post("found")["error"]
    assert post("fine")["data"] == {"id": 7}


def test_a_post_that_was_accepted_says_so_when_its_result_times_out(serve, site, tmp_path):
    ended = threading.Event()

    def never():
        ended.wait()
        yield b""

    site.page("/orders", status=303, location=site.page("/slow", never()))
    (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": {"/orders": {"post": {}}}}))
    gateway = serve(openapi={"api": {"spec": "api.json", "base_url": site.url}}, tools={"api__*": {"timeout": 1}})

    error = gateway.call_tool("api__post_orders", {})["result"]["error"]
    ended.set()

    assert "timed out" in error
    assert "The POST was accepted" in error


def test_a_redirect_goes_only_to_a_listed_host_and_without_the_headers(described, site):
    with serving() as listed, serving() as unlisted:
        for name, target in (("a", listed), ("b", unlisted)):
            site.page(f"/{name}", status=302, location=target.page("/file", "Here."))
        gateway = described({"/{to}": {"get": {}}}, headers={"X-Api-Key": "shared-secret"}, allow_hosts=[listed.host])

        followed, refused = (gateway.call_tool("api__get_to", {"to": name})["result"] for name in "ab")

    assert (followed["data"], listed.requests[0].headers["x-api-key"]) == ("Here.", None)
    assert ("is not allowed" in refused["error"], unlisted.requests) == (True, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"swagger": "1.2"}', "not an OpenAPI document"),
        ("<html>Sign in</html>", "not an OpenAPI"),
        ("openapi: [3", "not JSON or YAML"),
        ("openapi: 3.1.0", "Set base_url"),
    ],
)
def test_a_document_that_cannot_be_used_stops_start_up(serve, tmp_path, text, cause):
    (tmp_path / "api.yaml").write_text(text)

    with pytest.raises(ConfigError, match=f"openapi.api.spec .*{cause}"):
        serve(openapi={"api": {"spec": "api.yaml"}})


def test_options_for_a_misspelt_operation_stop_start_up(serve, site, tmp_path):
    paths = {"/refunds": {"post": {"operationId": "refundOrder"}}, "/admin": {"post": {"operationId": "reset"}}}
    (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    apis = {"api": {"spec": "api.json", "base_url": site.url, "exclude": ["reset"]}}

    assert names(serve(openapi=apis, tools={"api__reset": {"approval": True}})) == ["api__refundOrder"]
    with pytest.raises(
        ConfigError, match=r"tools.api__refund_order names no operation .* Did you mean api__refundOrder"
    ):
        serve(openapi=apis, tools={"api__refund_order": {"approval": True}})


def test_code_is_told_to_use_call_where_an_argument_cannot_be_a_keyword(described):
    reply = {"200": {"content": {"application/json": {"schema": {"type": "integer"}}}}}
    paths = {
        f"/{name}": {"get": {"parameters": [{"name": name, "in": "query"}], "responses": reply}}
        for name in ("to", "from")
    }
    registry = described(paths).kit.registry

    to, since = (json.loads(bytes(registry.get(f"api__get_{name}").beside_code.wire)) for name in ("to", "from"))

    assert to["function"]["description"].endswith("tools.api__get_to(to: Any = ...) -> int")
    assert since["function"]["description"].endswith('tools.call("api__get_from", {...}) -> int')


def test_yaml_is_read_as_version_1_2(serve, site, tmp_path):
    choices = "{name: q, in: query, schema: {enum: [NO, on, 2024-01-05, 12:30, 010]}}"
    text = (
        f"\ufeffopenapi: 3.1.0\r\nservers: [url: {site.url}]\r\npaths:\r\n  /a:\r\n    get: {{parameters: [{choices}]}}"
    )
    (tmp_path / "api.yaml").write_text(text, encoding="utf-8")

    schema = serve(openapi={"api": {"spec": "api.yaml"}}).kit.registry.get("api__get_a").tool.parameters

    assert schema["properties"]["q"]["enum"] == ["NO", "on", "2024-01-05", "12:30", "010"]


@pytest.mark.slow
def test_a_document_whose_url_is_down_is_fetched_later(serve, site):
    gateway = serve(openapi={"api": {"spec": f"{site.url}/api.json"}})
    assert "HTTP 404" in gateway.kit.registry.left_out()[0].reason

    site.page("/api.json", json.dumps({"openapi": "3.1.0", "paths": {"/a": {"get": {}}}}))

    assert eventually(lambda: names(gateway)) == ["api__get_a"]


def test_a_document_that_comes_late_is_not_offered_while_an_option_is_misspelt(serve, site):
    gateway = serve(openapi={"api": {"spec": f"{site.url}/api.json"}}, tools={"api__post_refund": {"approval": True}})

    site.page("/api.json", json.dumps({"openapi": "3.1.0", "paths": {"/refunds": {"post": {}}}}))

    eventually(lambda: "Did you mean api__post_refunds?" in gateway.kit.registry.left_out()[0].reason)
    assert names(gateway) == []


@pytest.mark.parametrize("file", ["petstore.yaml", pytest.param("openai.json", marks=pytest.mark.slow)])
def test_every_operation_of_a_public_document_is_offered_in_a_form_that_providers_take(serve, site, file):
    path = needs.shared(f"data/apis/{file}")
    gateway = serve(openapi={"api": {"spec": path, "base_url": site.url}})

    assert gateway.kit.registry.left_out() == []
    assert len(names(gateway)) >= len(re.findall(r'^ {6}"?operationId"?:', path.read_text(), re.MULTILINE))
    assert names(gateway)
    for listing in gateway.kit.registry:
        function = json.loads(bytes(listing.beside_code.wire))["function"]
        jsonschema_rs.validator_for(function["parameters"])
        assert len(function["description"]) <= 1024
        assert listing.tokens < 15_000
        assert all(re.fullmatch(r"[\w.-]{1,64}", name) for name in function["parameters"]["properties"])


@pytest.mark.slow
def test_schemas_whose_names_come_out_alike_stay_apart(described, site):
    kinds = {"订单": "string", "客户": "integer", "地址_1": "boolean"}
    fields = {f"f{number}": ref(name) for number, name in enumerate(kinds)}
    upload = takes({"properties": {"pet": ref("Pet")}}, "multipart/form-data")
    upload["post"]["parameters"] = [{"name": "shape", "in": "query", "schema": ref("PetForm")}]
    kinds |= {"Pet": "boolean", "PetForm": "integer"}
    paths = {"/a": takes({"properties": fields}), "/b": upload}
    gateway = described(paths, {name: {"type": kind} for name, kind in kinds.items()})
    site.page("/a")
    site.page("/b")

    first = gateway.call_tool("api__post_a", {"body": {"f0": "a", "f1": 2, "f2": True}})
    second = gateway.call_tool("api__post_b", {"shape": 3, "body": {"pet": True}})

    assert (first["result"]["error"], second["result"]["error"]) == (None, None)
    assert [request.path for request in site.requests] == ["/a", "/b?shape=3"]
    assert json.loads(site.requests[0].body) == {"f0": "a", "f1": 2, "f2": True}


@pytest.mark.slow
def test_a_reply_is_json_however_its_type_is_capitalised(described, site):
    site.page("/a", '{"id": 7}', content_type="Application/JSON")

    assert described({"/a": {"get": {}}}).call_tool("api__get_a", {})["result"]["data"] == {"id": 7}
