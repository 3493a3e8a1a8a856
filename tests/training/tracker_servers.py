"""Stand-ins on loopback for the servers of W&B and MLflow, with only the calls that a training run makes."""

import collections
import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


class Wandb:
    """Written from the client's GraphQL queries and its file stream."""

    def __init__(self):
        self.runs = {}
        self.rows_received = 0

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            return 200, self._stream(self.runs[path.split("/")[-2]], request)
        query = request.get("query", "")
        variables = request.get("variables")
        if "query Viewer" in query:
            data = {"viewer": {"id": "1", "entity": "team", "username": "user"}}
        elif "query RunResumeStatus" in query:
            data = {"model": {"bucket": self._resume_status(variables["name"])}}
        elif "mutation UpsertBucket" in query:
            data = {"upsertBucket": {"bucket": self._upsert(variables)}}
        elif "mutation CreateRunFiles" in query:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        else:
            data = {}
        return 200, {"data": data}

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        if run_id not in self.runs:
            self.runs[run_id] = SimpleNamespace(
                name=variables["displayName"], project=variables["project"], config={}, rows=[], exit_code=None
            )
        run = self.runs[run_id]
        if variables.get("config"):
            run.config = json.loads(variables["config"])
        project = {"name": run.project, "entity": {"name": "team"}}
        return {"id": run_id, "name": run_id, "displayName": run.name, "project": project}

    def _resume_status(self, run_id):
        run = self.runs.get(run_id)
        if run is None:
            return None
        return {
            "id": run_id,
            "name": run_id,
            "config": json.dumps(run.config),
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": "{}",
            "historyLineCount": len(run.rows),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def _stream(self, run, request):
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            rows = [json.loads(row) for row in history["content"]]
            self.rows_received += len(rows)
            run.rows[history["offset"] : history["offset"] + len(rows)] = rows
        if request.get("complete"):
            run.exit_code = request["exitcode"]
        return {}


class Mlflow:
    """Written from MLflow's REST API. It checks each batch with the real server's own function."""

    def __init__(self):
        self.experiments = []
        self.runs = {}
        self.batches_before_outage = float("inf")
        self.is_answering = threading.Event()
        self.is_answering.set()

    def answer(self, path, request):
        self.is_answering.wait()
        call = path.removeprefix("/api/2.0/mlflow/")
        if call == "experiments/create":
            self.experiments.append(request["name"])
            return 200, {"experiment_id": request["name"]}
        if call == "experiments/get-by-name" and request["experiment_name"] in self.experiments:
            return 200, {"experiment": {"experiment_id": request["experiment_name"]}}
        if call == "runs/create":
            return 200, {"run": self._create(request)}
        run = self.runs.get(request.get("run_id"))
        if run is None:
            return 404, {"error_code": "RESOURCE_DOES_NOT_EXIST"}
        if call == "runs/get":
            return 200, {"run": self._describe(run)}
        if call == "runs/update":
            run.info["status"] = request["status"]
            return 200, {"run_info": run.info}
        return self._log_batch(run, request)

    def _create(self, request):
        run_id = f"{request['start_time']:032}"
        info = {"run_id": run_id, "lifecycle_stage": "active", "status": "RUNNING"}
        info |= {key: request[key] for key in ("experiment_id", "run_name")}
        self.runs[run_id] = SimpleNamespace(info=info, params={}, tags={}, metrics=collections.defaultdict(list))
        return {"info": info}

    def _describe(self, run):
        data = {
            "params": [{"key": key, "value": value} for key, value in run.params.items()],
            "tags": [{"key": key, "value": value} for key, value in run.tags.items()],
            "metrics": [max(points, key=lambda point: point["step"]) for points in run.metrics.values()],
        }
        return {"info": run.info, "data": data}

    def _log_batch(self, run, request):
        from mlflow import MlflowException
        from mlflow.entities import Metric, Param, RunTag
        from mlflow.utils import validation

        if self.batches_before_outage <= 0:
            return 503, {"error_code": "TEMPORARILY_UNAVAILABLE"}
        self.batches_before_outage -= 1
        points = [point | {"step": int(point["step"])} for point in request.get("metrics", [])]
        metrics = [Metric(point["key"], float(point["value"]), 0, point["step"]) for point in points]
        params = [Param(**param) for param in request.get("params", [])]
        tags = [RunTag(**tag) for tag in request.get("tags", [])]
        try:
            validation._validate_batch_log_limits(metrics, params, tags)
            validation._validate_batch_log_data(metrics, params, tags)
        except MlflowException as error:
            return 400, {"error_code": error.error_code, "message": error.message}
        for param in params:
            if run.params.setdefault(param.key, param.value) != param.value:
                return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "a param cannot change"}
        run.tags |= {tag.key: tag.value for tag in tags}
        for point in points:
            run.metrics[point["key"]].append(point)
        return 200, {}


@contextlib.contextmanager
def serving(stand_in):
    """Yields the stand-in's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            address = urlsplit(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            request = json.loads(body) if body else dict(parse_qsl(address.query))
            status, answer = stand_in.answer(address.path, request)
            content = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *arguments): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
