"""Serves `gs://bucket` on a loopback port, and lists the requests in a file."""

import contextlib
import logging
import socketserver
import sys
import threading
from pathlib import Path

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound

get_object = server.objects.download


def download(request, response, storage, *rest):
    """Serves an object with the header that the real service sends, and that a pod's checkpoint layout needs."""
    get_object(request, response, storage, *rest)
    with contextlib.suppress(NotFound):
        metadata = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        if metadata["name"].endswith(".ocdbt"):
            response["x-goog-generation"] = metadata["generation"]


def handle(router, method, serve=server.Router.handle):
    """While there is a file called `outage`, every request fails, with the status in it or with 503."""
    try:
        status = int(Path("outage").read_text() or 503)
    except FileNotFoundError:
        return serve(router, method)
    request = router._request_handler
    request.rfile.read(int(request.headers.get("Content-Length", 0)))
    request.send_error(status)


server.Router.handle = handle
server.Storage._write_config_to_file = lambda _: None  # It would write its whole index at each change.
server.objects.download = download
for _, methods in server.HANDLERS:
    methods.update({verb: download for verb, handler in methods.items() if handler is get_object})
logging.disable()
socketserver.TCPServer.handle_error = lambda *_: None  # Clients are killed in mid-request.
socketserver.TCPServer.request_queue_size = 1024  # It answers one at a time, and clients ask many at once.
server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
with open(sys.argv[2], "w", buffering=1) as log:
    server.RequestHandler.log_request = lambda self, code, *_: log.write(f"{self.command} {self.path} {code:d}\n")
    threading.Event().wait()
