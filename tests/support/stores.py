"""An HTTP store on loopback that can misbehave, and a real S3 server where one is installed."""

import contextlib
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.projects import wait_until


class HttpStore(ThreadingHTTPServer):
    """`statuses` gives a method's answer to every request. One that `hangs` gives none, and the others are logged."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.entries, self.requests, self.statuses = {}, [], {}
        self.hangs, self.missing_status, self.authorization = False, 404, None
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/kiln"

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def damage(self, chosen):
        for path in filter(chosen, list(self.entries)):
            data = self.entries[path]
            self.entries[path] = data[:-5] + bytes([data[-5] ^ 1]) + data[-4:]


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        store, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if store.hangs:
            store.closed.wait()
            return
        store.requests.append((self.command, self.path))
        given = self.headers.get("Authorization")
        if status := store.statuses.get(self.command) or (store.authorization not in (None, given) and 401):
            # Real stores quote what they were sent.
            data = f"refused: {given}".encode()
        elif self.command == "PUT":
            store.entries[self.path], status, data = body, 201, b""
        else:
            status, data = (
                200 if self.path in store.entries else store.missing_status,
                store.entries.get(self.path, b""),
            )
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_PROPFIND = do_HEAD = do_MKCOL = _answer

    def log_message(self, *_):
        pass


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _answers(url):
    try:
        return bool(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=1))
    except urllib.error.HTTPError:
        return True
    except OSError:
        return False


@contextlib.contextmanager
def s3_server(folder, key, secret):
    """rclone's, which checks signatures. Yields its endpoint; each folder in `folder` is a bucket."""
    address = f"127.0.0.1:{_free_port()}"
    command = ["rclone", "serve", "s3", "--config=", f"--addr={address}", f"--auth-key={key},{secret}", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _answers(f"http://{address}"))
            yield f"http://{address}"
        finally:
            server.kill()
