"""Qdrant's REST API on loopback, answered by local mode, for where no real server is at hand.

Like a strict server it demands the API key and a payload index for every filtered field. Given Qdrant's OpenAPI
description, it also refuses any request that does not fit it.
"""

import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import jsonschema
from pydantic_core import to_jsonable_python
from qdrant_client import QdrantClient, models

API_KEY = "key-for-tests"


class Refused(Exception):
    pass


class Description:
    """Checks requests against an OpenAPI description. Fields that it does not name are refused too."""

    def __init__(self, file):
        self._api = json.loads(file.read_text(), object_hook=self._to_json_schema)

    @staticmethod
    def _to_json_schema(node):
        if node.get("type") == "object" and "properties" in node:
            node.setdefault("additionalProperties", False)
        if node.get("nullable") is True:
            node["type"] = [node["type"], "null"] if "type" in node else "null"
        return node

    def check(self, method, template, query, body):
        operation = self._api["paths"][template][method.lower()]
        if unknown := query.keys() - {parameter["name"] for parameter in operation.get("parameters", ())}:
            raise Refused(f"unknown parameters {unknown}")
        if "requestBody" in operation:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            validator = jsonschema.Draft7Validator({"allOf": [schema], "components": self._api["components"]})
            if error := next(validator.iter_errors(body), None):
                raise Refused(f"does not fit the description: {error.message[:200]}")


class QdrantServer:
    def __init__(self, description=None):
        self.requests = []
        self.before_request = lambda method, route: None
        self._description = description
        self._store = QdrantClient(":memory:")
        self._indexes = defaultdict(dict)
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def _handler(server):
        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                status, reply = 403, {"status": {"error": "Invalid api-key"}}
                if self.headers.get("api-key") == API_KEY:
                    try:
                        status, reply = 200, {"result": server._answer(self.command, self.path, body), "status": "ok"}
                    except (Refused, ValueError) as error:
                        status, reply = 400, {"status": {"error": str(error)}}
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(to_jsonable_python(reply)).encode())

            do_GET = do_PUT = do_POST = do_DELETE = answer

            def log_message(self, *arguments):
                pass

        return Handler

    def _answer(self, method, target, body):
        url = urlsplit(target)
        name, route = re.fullmatch(r"/collections/([^/]+)(.*)", url.path).groups()
        self.before_request(method, route)
        self.requests.append((method, route))
        if self._description:
            self._description.check(method, "/collections/{collection_name}" + route, parse_qs(url.query), body)
        with self._lock:
            for part in ("filter", "update_filter"):
                if missing := set(_filtered_fields((body or {}).get(part))) - self._indexes[name].keys():
                    raise Refused(f"Index required but not found for {missing}")
            return self._apply(method, route, name, body)

    def _apply(self, method, route, name, body):
        store = self._store
        match method, route:
            case "GET", "/exists":
                return {"exists": store.collection_exists(name)}
            case "GET", "":
                return store.get_collection(name).model_copy(update={"payload_schema": self._indexes[name]})
            case "PUT", "":
                request = models.CreateCollection(**body)
                return store.create_collection(name, request.vectors, metadata=request.metadata)
            case "DELETE", "":
                return store.delete_collection(name)
            case "PUT", "/index":
                index = models.PayloadIndexInfo(data_type=body["field_schema"], points=0)
                self._indexes[name][body["field_name"]] = index
                return {"operation_id": 0, "status": "completed"}
            case "PUT", "/points":
                request = models.PointsList(**body)
                return store.upsert(
                    name, request.points, update_filter=request.update_filter, update_mode=request.update_mode
                )
            case "POST", "/points":
                request = models.PointRequest(**body)
                return store.retrieve(name, request.ids, request.with_payload, request.with_vector)
            case "POST", "/points/delete":
                return store.delete(name, body.get("points") or models.Filter(**body["filter"]))
            case "POST", "/points/scroll":
                request = models.ScrollRequest(**body)
                points, offset = store.scroll(
                    name, request.filter, request.limit, None, request.offset, request.with_payload, request.with_vector
                )
                return {"points": points, "next_page_offset": offset}
            case "POST", "/points/query":
                request = models.QueryRequest(**body)
                return store.query_points(
                    name,
                    request.query,
                    request.using,
                    query_filter=request.filter,
                    limit=request.limit,
                    with_payload=request.with_payload,
                )
        raise Refused(f"{method} {route} is not served")


def _filtered_fields(node):
    if isinstance(node, dict) and "key" in node:
        yield node["key"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _filtered_fields(child)
