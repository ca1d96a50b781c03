"""The habits of large public documents: many files, Swagger 2.0, and Kubernetes' patches."""

import json
from email import message_from_bytes
from urllib.parse import quote

import pytest
import yaml

from gateway import ConfigError
from tests.tools.sites import serving

pytestmark = pytest.mark.slow


def tools_of(gateway):
    return sorted(each.name.removeprefix("api__") for each in gateway.kit.registry if "__" in each.name)


def ran(gateway, operation, **arguments):
    result = gateway.call_tool(f"api__{operation}", arguments)["result"]
    return result["error"] or "ok"


def posting(called, schema):
    return {"post": {"operationId": called, "requestBody": {"content": {"application/json": {"schema": schema}}}}}


def in_many_files(elsewhere):
    droplet = {
        "type": "object",
        "required": ["size"],
        "properties": {
            "size": {"$ref": "../shared/sizes.yml#/slug"},
            "parent": {"$ref": "#"},
            "tag": {"$ref": "../api.yml#/components/schemas/Tag"},
        },
    }
    paths = {
        "/droplets": {"post": {"$ref": "resources/create droplet.yml"}},
        "/missing": posting("missing", {"$ref": "shared/missing.yml"}),
        "/elsewhere": posting("elsewhere", {"$ref": elsewhere}),
    }
    return {
        "api.yml": {"openapi": "3.0.0", "paths": paths, "components": {"schemas": {"Tag": {"type": "boolean"}}}},
        "resources/create droplet.yml": posting("create", {"$ref": "droplet.yml"})["post"],
        "resources/droplet.yml": droplet,
        "shared/sizes.yml": {"slug": {"$ref": "#/slugs"}, "slugs": {"enum": ["small", "large"]}},
    }


def check_droplets(gateway, site):
    site.page("/droplets", "{}")
    assert tools_of(gateway) == ["create"]
    assert ran(gateway, "create", body={"size": "small", "tag": True, "parent": {"size": "large"}}) == "ok"
    assert "huge" in ran(gateway, "create", body={"size": "small", "parent": {"size": "huge"}})
    assert "boolean" in ran(gateway, "create", body={"size": "small", "tag": [1]})


@pytest.mark.parametrize("elsewhere", ["../outside.yml", "link.yml", ".hidden.yml", "toolway.yaml", "notes.txt"])
def test_neighbouring_files_are_read_from_the_documents_own_folder_only(serve, site, tmp_path, elsewhere):
    folder = tmp_path / "spec"
    for name, content in in_many_files(elsewhere).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(yaml.safe_dump(content))
    for name in ("../outside.yml", ".hidden.yml", "toolway.yaml", "notes.txt"):
        (folder / name).write_text("type: object")
    (folder / "link.yml").symlink_to(tmp_path / "outside.yml")

    check_droplets(serve(openapi={"api": {"spec": "spec/api.yml", "base_url": site.url}}), site)


def test_they_are_fetched_from_its_own_origin_only(serve, site):
    with serving() as other:
        for name, content in in_many_files(other.page("/schema.yml", "type: object")).items():
            site.page(f"/spec/{quote(name)}", yaml.safe_dump(content))

        check_droplets(serve(openapi={"api": {"spec": f"{site.url}/spec/api.yml"}}), site)

        assert other.requests == []


def test_swagger_2(serve, site, tmp_path):
    def array(name, **more):
        return {"name": name, "in": "query", "type": "array", "items": {"type": "integer"}, **more}

    channel = {"name": "channel", "in": "formData", "type": "string", "required": True}
    user = {"name": "user", "in": "body", "required": True, "schema": {"$ref": "#/definitions/User"}}
    document = {
        "swagger": "2.0",
        "host": site.host,
        "basePath": "/api",
        "schemes": ["http"],
        "parameters": {"Id": {"name": "id", "in": "path", "type": "integer", "required": True}},
        "definitions": {"User": {"type": "object", "properties": {"age": {"type": "integer", "x-nullable": True}}}},
        "paths": {
            "/users/{id}": {
                "parameters": [{"$ref": "#/parameters/Id"}],
                "get": {"operationId": "get", "parameters": [array("a"), array("b", collectionFormat="multi")]},
                "put": {"operationId": "put", "parameters": [user]},
            },
            "/chat.post": {"post": {"operationId": "say", "parameters": [channel, array("to") | {"in": "formData"}]}},
        },
    }
    (tmp_path / "api.json").write_text(json.dumps(document))
    gateway = serve(openapi={"api": {"spec": "api.json"}})

    ran(gateway, "get", id=7, a=[1, 2], b=[3, 4])
    ran(gateway, "put", id=7, body={"age": None})
    ran(gateway, "say", body={"channel": "a b", "to": [1, 2]})

    assert "integer" in ran(gateway, "put", id=7, body={"age": "old"})
    assert [(each.path, each.headers["content-type"], each.body) for each in site.requests] == [
        ("/api/users/7?a=1,2&b=3&b=4", None, ""),
        ("/api/users/7", "application/json", '{"age":null}'),
        ("/api/chat.post", "application/x-www-form-urlencoded", "channel=a%20b&to=1,2"),
    ]


def test_a_patch_goes_as_the_type_that_fits_its_body(described, site):
    def patching(called, *kinds):
        content = {f"application/{kind}": {"schema": {"type": "object"}} for kind in kinds}
        return {"patch": {"operationId": called, "requestBody": {"content": content}}}

    kinds = ["apply-patch+yaml", "json-patch+json", "merge-patch+json", "strategic-merge-patch+json"]
    gateway = described({"/pod": patching("pod", *kinds), "/custom": patching("custom", *kinds[:3])})

    ran(gateway, "pod", body={"spec": {}})
    ran(gateway, "custom", body={"spec": {}})
    ran(gateway, "pod", body=[{"op": "remove", "path": "/spec"}])

    assert [each.headers["content-type"] for each in site.requests] == [f"application/{kinds[at]}" for at in (3, 2, 1)]


def test_a_port_stays_a_number_or_a_name(described, site):
    port = {"type": "string", "format": "int-or-string"}
    gateway = described({"/": posting("open", {"type": "array", "items": port})})

    ran(gateway, "open", body=[8080, "http", "80"])

    assert json.loads(site.requests[0].body) == [8080, "http", "80"]


def test_an_optional_header_is_an_argument_unless_it_is_reserved_or_configured(described, site):
    names = ["If-Match", "Idempotency-Key", "X-Tenant", "Host", "X-API-Key", "X-Forwarded-For", "Impersonate-User"]
    names += ["Sudo", "As-User", "X-On-Behalf-Of", "es-security-runas-user", "X-User-Id", "REMOTE_USER"]
    operation = {"operationId": "put", "parameters": [{"name": name, "in": "header"} for name in names]}
    gateway = described({"/": {"put": operation}}, headers={"x-tenant": "ours"})

    ran(gateway, "put", **{"If-Match": '"v1"'})

    [tool] = [each for each in gateway.http.get("/api/tools").json()["tools"] if each["name"] == "api__put"]
    assert list(tool["parameters"]["properties"]) == names[:2]
    assert site.requests[0].headers["if-match"] == '"v1"'


def test_a_multipart_field_is_written_in_its_style_or_its_type(described, site):
    encoding = {"meta": {"style": "deepObject"}, "ids": {"explode": False}, "rows": {"contentType": "application/json"}}
    content = {"multipart/form-data": {"schema": {"type": "object"}, "encoding": encoding}}
    gateway = described({"/": {"post": {"operationId": "send", "requestBody": {"content": content}}}})

    ran(gateway, "send", body={"meta": {"a": "x&y"}, "ids": [1, 2], "rows": [1, 2]})

    [sent] = site.requests
    parts = message_from_bytes(f"content-type: {sent.headers['content-type']}\n\n{sent.body}".encode()).get_payload()
    fields = [(part.get_param("name", header="content-disposition"), part.get_payload()) for part in parts]
    assert fields == [("meta[a]", "x&y"), ("ids", "1,2"), ("rows", "[1,2]")]


def test_reserved_characters_are_kept_where_they_are_allowed_and_harmless(described, site):
    parameter = {"name": "path", "in": "query", "allowReserved": True}
    gateway = described({"/": {"get": {"operationId": "get", "parameters": [parameter]}}})

    ran(gateway, "get", path="a/b:c&admin=1#")

    assert site.requests[0].path == "/?path=a/b:c%26admin%3D1%23"


def test_an_empty_list_is_not_sent_as_an_empty_filter(described, site):
    parameter = {"name": "ids", "in": "query", "explode": False}
    gateway = described({"/": {"delete": {"operationId": "delete", "parameters": [parameter]}}})

    assert "nothing was sent" in ran(gateway, "delete", ids=[])
    assert site.requests == []


def test_a_misspelt_exclusion_stops_start_up(described):
    with pytest.raises(ConfigError, match="no operation 'dropAl', which `exclude` names"):
        described({"/": {"delete": {"operationId": "dropAll"}}}, exclude=["dropAl"])


def test_the_next_page_is_shown_beside_the_body_and_cached_with_it(described, site):
    link = '<https://api.example.com/?page=2>; rel="next"'
    site.page("/", "[1]", content_type="application/json", link=link, etag='"v1"', cache_control="max-age=60")
    put = {"operationId": "put", "parameters": [{"name": "If-Match", "in": "header"}]}
    gateway = described({"/": {"get": {"operationId": "list"}, "put": put}})

    for reply in (gateway.call_tool("api__list", {}), gateway.call_tool("api__list", {})):
        assert reply["result"]["data"] == [1]
        assert json.loads(reply["formatted"]) == {"link": link, "etag": '"v1"', "body": [1]}
    assert len(site.requests) == 1


def test_prose_may_be_in_another_file_and_an_empty_file_costs_only_its_operation(described, tmp_path):
    (tmp_path / "words.yml").write_text("create: Makes a droplet.\nsize: In GB.\ntag: A label.")
    (tmp_path / "empty.yml").write_text("\n")
    size = {"type": "integer", "description": {"$ref": "words.yml#/size"}}
    named = {"$ref": "#/components/schemas/Size"}
    create = posting("create", {"type": "object", "properties": {"size": size, "description": named}})
    create["post"] |= {
        "summary": {"$ref": "intro.md"},
        "description": {"$ref": "words.yml#/create"},
        "parameters": [{"name": "tag", "in": "query", "description": {"$ref": "words.yml#/tag"}}],
    }
    gateway = described({"/": create, "/other": posting("other", {"$ref": "empty.yml"})}, {"Size": size})

    [tool] = [each for each in gateway.http.get("/api/tools").json()["tools"] if "__" in each["name"]]

    arguments = tool["parameters"]["properties"]
    assert tool["description"] == "Makes a droplet.\nPOST /"
    assert arguments["tag"] == {"description": "A label."}
    assert arguments["body"]["properties"] == {
        "size": {"type": "integer", "description": "In GB."},
        "description": {"$ref": "#/$defs/Size"},
    }
