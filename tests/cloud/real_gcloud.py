"""Runs commands through the real gcloud, and prints the REST requests that each sends to a server on loopback.

It is run by gcloud's own Python, in a network namespace of its own: `real_gcloud.py SDK_ROOT < commands.json`.
"""

import contextlib
import fcntl
import http.server
import io
import json
import os
import socket
import struct
import sys
import threading
from pathlib import Path

APIS = {
    "TPU": "",
    "COMPUTE": "compute/v1/",
    "POLICYTROUBLESHOOTER": "",
    "SECRETMANAGER": "",
    "CLOUDRESOURCEMANAGER": "",
    "STORAGE": "storage/v1/",
}
SET_INTERFACE_FLAGS = 0x8914
requests = []


class Recorder(http.server.BaseHTTPRequestHandler):
    """It finds whatever is asked for, and refuses every change, which ends the command."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_json = body and "json" in self.headers.get("Content-Type", "")
        requests.append({"method": self.command, "url": self.path, "body": json.loads(body) if is_json else None})
        found = {"name": "found", "selfLink": f"{address}{self.path.partition('?')[0]}", "projectNumber": "123"}
        answer = json.dumps(found if self.command == "GET" else {"error": {"code": 400, "message": "Recorded"}})
        self.send_response(200 if self.command == "GET" else 400)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer.encode())

    do_POST = do_DELETE = do_PATCH = do_PUT = do_GET

    def log_message(self, *_):
        pass


assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], "this has a network"
fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder)
threading.Thread(target=server.serve_forever, daemon=True).start()
address = f"http://127.0.0.1:{server.server_port}"
for api, path in APIS.items():
    os.environ[f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}"] = f"{address}/{path}"
os.environ.update(CLOUDSDK_AUTH_ACCESS_TOKEN="stand-in", CLOUDSDK_COMPUTE_DISABLE_BATCH_REQUEST="true")

library = Path(sys.argv[1], "lib")
sys.path[:0] = [str(library), str(library / "third_party")]
from googlecloudsdk import gcloud_main  # noqa: E402
from googlecloudsdk.calliope import base, cli  # noqa: E402

# Every gcloud holds the alpha commands. The `alpha` component adds only the group that leads to them.
alpha = Path("tracks/alpha").absolute()
alpha.mkdir(parents=True)
alpha.with_name("__init__.py").touch()
(alpha / "__init__.py").write_text(
    "from googlecloudsdk.calliope import base\n"
    "@base.ReleaseTracks(base.ReleaseTrack.ALPHA)\n"
    "class Alpha(base.Group):\n    'Alpha.'\n"
)
add_track = cli.CLILoader.AddReleaseTrack
cli.CLILoader.AddReleaseTrack = lambda loader, track, path, component: add_track(
    loader, track, str(alpha) if track == base.ReleaseTrack.ALPHA else path
)

gcloud = gcloud_main.CreateCLI([])
results = []
for command in json.load(sys.stdin):
    requests.clear()
    error = None
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            gcloud.Execute(command[1:])
        except BaseException as exception:
            error = repr(getattr(exception, "__context__", None) or exception)
    results.append({"requests": list(requests), "error": error})
Path("results.json").write_text(json.dumps(results))
