"""A web server on loopback that also answers as the Hub does, for the dataset `team/set`."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "secret"


class FileServer(ThreadingHTTPServer):
    """Serves `files`, and `commit`s on the Hub. `before_body` is called at each download, and may return a fault."""

    request_queue_size = 256

    def __init__(self, files=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.commits = dict(files or {}), {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.gets = self.bytes_sent = 0
        self.has_ranges, self.headers, self.head_headers = True, {"ETag", "Content-Length"}, set()
        self.before_body = lambda start: None  # the most bytes to send, or a status with its headers
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up once they have what they want."""

    def commit(self, files):
        name = f"{len(self.commits) + 10:x}" * 40
        self.commits[name] = files
        return name

    def variables(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if "/datasets/" not in path:
            return self.send_file(self.server.files.get(path))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_file(None)
        commit = next((name for name in self.server.commits if name in path), list(self.server.commits)[-1])
        files = self.server.commits[commit]
        if "/resolve/" in path:
            return self.send_file(files.get(path.split("/", 6)[-1]), {"X-Repo-Commit": commit})
        listed = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
        answer = {"id": "team/set", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if "/tree/" in path:
            answer = listed if path.rstrip("/").count("/") == 6 else None
        elif "paths-info" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [each for each in listed if each["path"] in asked]
        return self.send_file(None) if answer is None else self.send(200, {}, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, body, headers=None):
        server = self.server
        if body is None:
            server.gets += self.command == "GET"
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        wanted = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, stop = (int(wanted[1]), min(int(wanted[2] or len(body)) + 1, len(body))) if wanted else (0, len(body))
        fault = None
        if self.command == "GET":
            server.gets += 1
            fault = server.before_body(start)
        if isinstance(fault, tuple) or (wanted and start >= len(body)):
            return self.send(*fault or (416, {}))
        own = {"ETag": f'"{hashlib.sha1(body[:: len(body) // 10**5 + 1]).hexdigest()}"', "Content-Length": stop - start}
        own["Last-Modified"] = self.date_time_string(int(own["ETag"][1:8], 16))
        names = server.headers | (server.head_headers if self.command == "HEAD" else set())
        headers = (headers or {}) | {name: own[name] for name in names}
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"} if wanted else {}
        sent = memoryview(body)[start:stop][:fault] if self.command == "GET" else b""
        server.bytes_sent += len(sent)
        return self.send(206 if wanted else 200, headers, sent)

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
