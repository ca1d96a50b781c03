"""Stands in for a Qdrant server: the REST routes that we use, answered by qdrant-client's own embedded engine."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit


def _answer(qdrant, method, path, body):
    from qdrant_client import models

    _, name, *rest = [*path.strip("/").split("/"), None]
    match method, *rest[:-1]:
        case ("GET",):
            return qdrant.get_collections()
        case ("GET", "exists"):
            return {"exists": qdrant.collection_exists(name)}
        case ("PUT",):
            return qdrant.create_collection(name, models.CreateCollection(**body).vectors)
        case ("DELETE",):
            return qdrant.delete_collection(name)
        case ("PUT", "points"):
            points = models.PointsBatch(**body).batch if "batch" in body else models.PointsList(**body).points
            return qdrant.upsert(name, points)
        case ("POST", "points"):
            return qdrant.retrieve(name, body["ids"], with_payload=body["with_payload"])
        case ("POST", "points", "delete"):
            return qdrant.delete(name, models.PointIdsList(**body))
        case ("POST", "points", "scroll"):  # in small pages, so that the client has to follow the offset
            points, offset = qdrant.scroll(name, limit=2, offset=body.get("offset"), with_payload=body["with_payload"])
            return {"points": points, "next_page_offset": offset}
        case ("POST", "points", "query"):
            return qdrant.query_points(name, body["query"]["nearest"], limit=body["limit"])
    raise LookupError(f"{method} {path}")


@contextmanager
def qdrant_server(api_key=None):
    """Yields its URL."""
    from qdrant_client import QdrantClient

    qdrant = QdrantClient(":memory:")

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            status, reply = 403, {"status": {"error": "Invalid api-key"}}
            if self.headers.get("api-key") == api_key:
                result = _answer(qdrant, self.command, urlsplit(self.path).path, body)
                status, reply = 200, {"result": result, "status": "ok", "time": 0}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply, default=lambda model: model.model_dump(mode="json")).encode())

        do_GET = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
