"""Stands in for a Qdrant server: the REST routes that we use, answered by Qdrant's own engine (qdrant-edge-py).

Like a server in strict mode, it refuses a filter on a field that has no payload index.
"""

import json
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

from tests.support import needs

DONE = {"operation_id": 0, "status": "completed"}


class Collection:
    def __init__(self, folder, body):
        import qdrant_edge as edge

        def dense(params):
            return edge.EdgeVectorParams(params["size"], getattr(edge.Distance, params["distance"]))

        vectors = body.get("vectors") or {}
        vectors = dense(vectors) if "size" in vectors else {name: dense(each) for name, each in vectors.items()}
        sparse = {
            name: edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf if each.get("modifier") == "idf" else None)
            for name, each in (body.get("sparse_vectors") or {}).items()
        }
        self.edge = edge
        # Unlike a server's collection, a shard must have some vector.
        sparse = sparse or {"unused": edge.EdgeSparseVectorParams()}
        self.shard = edge.EdgeShard.create(tempfile.mkdtemp(dir=folder), edge.EdgeConfig(vectors or None, sparse))
        self.indexed = set()

    def filter(self, given):
        if not given:
            return None
        assert given.keys() == {"must"}
        return self.edge.Filter(must=[self.condition(each) for each in given["must"]])

    def condition(self, given):
        key = given.get("is_empty", given)["key"]
        assert key in self.indexed, f"{key} has no payload index"
        if "is_empty" in given:
            return self.edge.IsEmptyCondition(key)
        return self.edge.FieldCondition(key, match=self.edge.MatchAny(given["match"]["any"]))

    def vector(self, given):
        if isinstance(given, list):
            return given
        if "indices" in given:
            return self.edge.SparseVector(**given)
        return {name: self.vector(each) for name, each in given.items()}

    def update(self, operation):
        self.shard.update(operation)
        return DONE

    def answer(self, method, path, body):
        edge, shard, operations = self.edge, self.shard, self.edge.UpdateOperation
        match method, *path:
            case ("PUT", "index"):
                assert body["field_schema"] == "keyword"
                self.indexed.add(body["field_name"])
                return self.update(operations.create_field_index(body["field_name"], edge.PayloadSchemaType.Keyword))
            case ("PUT", "points"):
                points = [edge.Point(p["id"], self.vector(p["vector"]), p.get("payload")) for p in body["points"]]
                mode = {None: None, "update_only": edge.UpdateMode.UpdateOnly}[body.get("update_mode")]
                return self.update(operations.upsert_points(points, self.filter(body.get("update_filter")), mode))
            case ("POST", "points", "delete"):
                return self.update(operations.delete_points(body["points"]))
            case ("POST", "points"):
                return [_record(p) for p in shard.retrieve(body["ids"], body["with_payload"], body["with_vector"])]
            case ("POST", "points", "scroll"):
                where = self.filter(body.get("filter"))
                asked = edge.ScrollRequest(body.get("offset"), min(body["limit"], 50), where, body["with_payload"])
                points, offset = shard.scroll(asked)  # in small pages, so that the client has to follow the offset
                return {"points": [_record(point) for point in points], "next_page_offset": offset}
            case ("POST", "facet"):
                assert body["key"] in self.indexed
                hits = shard.facet(edge.FacetRequest(body["key"], body["limit"], body["exact"])).hits
                return {"hits": [{"value": hit.value, "count": hit.count} for hit in hits]}
            case ("POST", "points", "query"):
                idf = body.get("params", {}).get("idf")
                asked = edge.QueryRequest(
                    body["limit"],
                    query=edge.Query.Nearest(self.vector(body["query"]["nearest"]), body.get("using")),
                    filter=self.filter(body.get("filter")),
                    params=idf and edge.SearchParams(idf=edge.IdfParams(self.filter(idf["corpus"]))),
                )
                return {"points": [{"id": p.id, "version": 0, "score": p.score} for p in shard.query(asked)]}
        raise LookupError(f"{method} {path}")


def _record(point):
    vector = point.vector
    return {"id": point.id, "payload": point.payload, "vector": vector.get("") if isinstance(vector, dict) else vector}


def _answer(collections, folder, method, path, body):
    name, *rest = path.strip("/").split("/")[1:] or [None]
    match method, *rest:
        case ("GET",):
            return {"collections": [{"name": name} for name in collections]}
        case ("GET", "exists"):
            return {"exists": name in collections}
        case ("PUT",):
            assert name not in collections
            collections[name] = Collection(folder, body)
        case ("DELETE",):
            collections.pop(name).shard.close()
        case _:
            return collections[name].answer(method, rest, body)
    return True


@contextmanager
def qdrant_server(api_key=None, version="1.19.0"):
    """Yields its URL. With no version, it is as if a proxy hid the root path."""
    needs.module("qdrant_edge")
    collections = {}

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            status, reply = 403, {"status": {"error": "Invalid api-key"}}
            if self.path == "/" and version:
                status, reply = 200, {"title": "qdrant - vector search engine", "version": version}
            elif self.path == "/":
                status, reply = 404, {}
            elif self.headers.get("api-key") == api_key:
                try:
                    result = _answer(collections, folder, self.command, urlsplit(self.path).path, body)
                    status, reply = 200, {"result": result, "status": "ok", "time": 0}
                except Exception as error:
                    status, reply = 400, {"status": {"error": repr(error)}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply, default=str).encode())

        do_GET = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

        def log_message(self, *args):
            pass

    with tempfile.TemporaryDirectory() as folder, HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            for collection in collections.values():
                collection.shard.close()
