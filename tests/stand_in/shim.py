"""Stands in for gcloud, kubectl or curl: `shim.py PORT TOOL ARGUMENTS...` passes the call to the test's own process."""

import json
import os
import socket
import sys

port, tool, *arguments = sys.argv[1:]
request = {
    "tool": tool,
    "arguments": arguments,
    "cwd": os.getcwd(),
    "host": os.environ.get("STAND_IN_HOST"),
    "stdin": sys.stdin.read() if "@-" in arguments else "",
}
with socket.create_connection(("127.0.0.1", int(port))) as connection, connection.makefile("rw") as stream:
    print(json.dumps(request), file=stream, flush=True)
    answer = json.loads(stream.readline())
print(answer["out"], end="")
sys.exit(answer["error"])
