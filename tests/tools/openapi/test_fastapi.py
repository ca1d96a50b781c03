"""A real FastAPI app, by the document that it serves."""

import socket
import threading
from typing import Annotated

import pytest
import uvicorn
from fastapi import FastAPI, Form, Header, HTTPException, Query, Response, UploadFile
from pydantic import BaseModel

from tests.support.background import eventually
from tests.support.model import call, say

PNG = b"\x89PNG\r\n\x1a\n"
app = FastAPI()


class Category(BaseModel):
    name: str
    note: str | None = None
    children: list["Category"] = []


@app.get("/orders/{order_id}", operation_id="getOrder")
def get_order(order_id: str, authorization: Annotated[str, Header()], tag: Annotated[list[str], Query()] = ()):
    if order_id == "none":
        raise HTTPException(404, "No such order")
    return {"id": order_id, "tags": tag, "ann": authorization == "Bearer ann-token", "echo": authorization}


@app.post("/categories", operation_id="addCategory")
def add_category(category: Category) -> Category:
    return category


@app.post("/login", operation_id="login")
def login(name: Annotated[str, Form()], keep: Annotated[bool, Form()]):
    return [name, keep]


@app.post("/uploads", operation_id="upload")
async def upload(files: list[UploadFile], note: Annotated[str, Form()]):
    return [note, *[[each.filename, each.content_type, (await each.read()).decode()] for each in files]]


@app.get("/logo", operation_id="logo")
def logo():
    return Response(PNG, media_type="image/png", headers={"content-disposition": 'inline; filename="../logo.png"'})


@pytest.fixture(scope="module")
def url():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    eventually(lambda: server.started)
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    thread.join()


@pytest.fixture
def shop(serve, url):
    headers = {"Authorization": "Bearer {{credential.shop}}"}
    gateway = serve(openapi={"shop": {"spec": f"{url}/openapi.json", "headers": headers}})
    gateway.api("PUT", "/api/users/ann/credentials/shop", {"value": "ann-token"})
    gateway.create_session("s1", user="ann")
    return gateway


def test_conversations_share_no_cached_upload(serve, model, url):
    gateway = serve(openapi={"shop": {"spec": f"{url}/openapi.json"}}, tools={"shop__upload": {"cache": True}})

    def upload(content):
        sent = call("shop__upload", body={"files": ["a.txt"], "note": "hi"})
        model.will(call("file_write", path="a.txt", content=content), sent, say("Done."))
        return gateway.chat("Go", mode="auto").results[-1]["data"][1][2]

    assert [upload("ann's"), upload("bob's")] == ["ann's", "bob's"]


def test_a_turn_uses_every_kind_of_operation(shop, model):
    model.strict = False
    shop.http.put("/api/sessions/s1/files/in/a.csv", content=b"n\n1\n")
    tree = {"name": "a", "note": None, "children": [{"name": "b", "note": "é", "children": []}]}
    model.will(
        call("shop__getOrder", order_id="a b?c#d%", tag=["x&y", "z"])
        + call("shop__getOrder", order_id="none")
        + call("shop__addCategory", body=tree)
        + call("shop__addCategory", body={"name": "a", "children": [{}]})
        + call("shop__login", body={"name": "a=b&c", "keep": True})
        + call("shop__upload", body={"files": ["in/a.csv"], "note": "hi"})
        + call("shop__logo"),
        say("Done."),
    )

    reply = shop.chat("Go", mode="auto", session="s1")

    order, missing, added, invalid, login, uploaded, _ = reply.results
    assert order["data"] == {"id": "a b?c#d%", "tags": ["x&y", "z"], "ann": True, "echo": "Bearer [redacted]"}
    assert missing["error"] == 'HTTP 404. {"detail":"No such order"}'
    assert (added["data"], login["data"]) == (tree, ["a=b&c", True])
    assert "Invalid arguments" in invalid["error"]
    assert uploaded["data"] == ["hi", ["a.csv", "text/csv", "n\n1\n"]]
    assert [(each["path"], each["media_type"]) for each in reply.gateway["files"]] == [("logo.png", "image/png")]
    assert [shop.kit.registry.get(f"shop__{name}").side_effects for name in ("logo", "login")] == [False, True]


def test_an_argument_stays_in_its_place(shop):
    def error(name, **arguments):
        return shop.call_tool(name, arguments, session="s1")["result"]["error"]

    for value in ("..", ".", "", "1/../../logo", "..\\logo", "..;"):
        assert "one segment of a path" in error("shop__getOrder", order_id=value)
    assert "Invalid arguments" in error("shop__getOrder", order_id="1", authorization="Bearer other")
    assert "'..' in it" in error("shop__upload", body={"files": ["../toolway.yaml"], "note": ""})
