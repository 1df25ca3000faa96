"""Kaggle's API on a loopback port, with its known quirks. It runs each pushed notebook in a process."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlparse

MACHINE = Path(__file__).with_name("machine")
USER, TOKEN, KEY = "tester", "KGAT_made_up_for_these_tests", "made-up-legacy-key"
KINDS = ("dataset", "competition", "kernel", "model")
SLOTS = {"TpuV5E8": ("TPU", 1), "NvidiaTeslaT4": ("GPU", 2)}


class DeniedError(Exception):
    pass


@dataclass
class Version:
    slug: str
    number: int
    push: dict
    root: Path
    sources: dict = field(default_factory=dict)
    state: str = "QUEUED"
    polls: int = 0
    log: list = field(default_factory=list)
    changed: threading.Condition = field(default_factory=threading.Condition)

    @property
    def has_ended(self):
        return self.state not in ("QUEUED", "RUNNING")

    @property
    def session(self):
        """What the client passes to the notebook's first cell."""
        return eval(f"dict{re.search(r'session[.]begin(.*)', self.cells[0])[1]}")

    @property
    def cells(self):
        return [cell["source"] for cell in json.loads(self.push["text"])["cells"] if "outputs" in cell]

    def note(self, line=None, state=None):
        with self.changed:
            self.log += [line] if line else []
            self.state = state or self.state
            self.changed.notify_all()


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.versions, self.calls, self.threads = [], [], []
        self.inputs = {}  # The folders of the datasets, competitions and models that exist.
        self.tokens, self.is_verified, self.quota_hours, self.other_sessions = {TOKEN}, True, 30, 0
        self.step_hours, self.limit_seconds, self.runner = 1, None, "shell"
        self.script = None  # A function that stands in for running a version, and returns its last state.
        self.fault = lambda method: None  # It may return an HTTP status, "cut" or "lost".
        self.odd_names = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for thread in self.threads:
            thread.join()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def history(self, slug):
        return [each for each in self.versions if each.slug == slug]

    def version(self, body):
        if not (history := self.history(f"{body['userName']}/{body['kernelSlug']}")):
            raise DeniedError
        return history[int(body.get("versionLabel", "v0").removeprefix("v")) - 1]

    def IntrospectToken(self, body):
        return {"active": True, "username": USER}

    def GenerateAccessToken(self, body):
        self.tokens = {token := f"renewed-{len(self.calls)}"}
        return {"token": token, "expiresIn": 43200}

    def GetAcceleratorQuotaStatistics(self, body):
        used = f"{round((29 - self.quota_hours) * 3600) + 36000}s"
        quota = {"timeUsed": used, "timeReserved": "3600s", "totalTimeAllowed": "144000s"}
        return {"quotaRefreshTime": "2031-01-15T12:00:00Z", "gpuQuota": quota, "tpuQuota": quota}

    def GetKernel(self, body):
        version = self.version(body)
        metadata = {f"{kind}DataSources": list(found) for kind, found in version.sources.items()}
        return {
            "metadata": {**metadata, "currentVersionNumber": version.number},
            "blob": {"source": version.push["text"]},
        }

    def SaveKernel(self, body):
        slug = f"{USER}/{body['newTitle'].lower().replace(' ', '-')}"
        if len(body["text"].encode()) >= 10**6 or not 5 <= len(body["newTitle"]) <= 50:
            return {"error": "The kernel source must be less than 1 megabyte, and its title short."}
        if shape := body.get("machineShape"):
            name, most = SLOTS[shape]
            if self.other_sessions + sum(not each.has_ended for each in self.versions) >= most:
                return {"error": f"Maximum batch {name} session count of {most} reached."}
        version = Version(slug, len(self.history(slug)) + 1, body, self.folder / str(len(self.versions)))
        reply = {"ref": f"/code/{slug}", "url": f"{self.url}/code/{slug}", "versionNumber": version.number}
        for kind in KINDS:
            found = {name: self.input(kind, name, slug) for name in body.get(f"{kind}DataSources", [])}
            version.sources[kind] = {name: folder for name, folder in found.items() if folder}
            reply[f"invalid{kind.title()}Sources"] = [name for name, folder in found.items() if not folder]
        (version.root / "working").mkdir(parents=True)
        self.versions.append(version)
        return reply

    def input(self, kind, name, own):
        if kind != "kernel":
            return self.inputs.get(name)
        history = self.history(name)
        return name != own and history and history[-1].state == "COMPLETE" and history[-1].root / "working"

    def GetKernelSessionStatus(self, body):
        version = self.version(body)
        state, version.polls = version.state, version.polls + 1
        if state == "QUEUED":
            version.note(state="RUNNING")
            if not self.script:
                self.threads.append(threading.Thread(target=self.execute, args=(version,)))
                self.threads[-1].start()
        elif state == "RUNNING" and self.script:
            version.note(state=self.script(version))
        # Like any protobuf JSON, the reply leaves out a default value.
        return {} if state == "QUEUED" else {"status": state}

    def execute(self, version):
        for kind, found in version.sources.items():
            for name, folder in found.items():
                place = f"{'notebook' if kind == 'kernel' else kind}s/{name}"
                is_flat = self.versions.index(version) % 2  # Kaggle has two layouts.
                shutil.copytree(folder, version.root / "input" / (Path(name).name if is_flat else place))
        (version.root / "tmp").mkdir()
        (file := version.root / "pushed.ipynb").write_text(version.push["text"])
        machine = {
            "root": str(version.root),
            "shape": self.is_verified and version.push.get("machineShape"),
            "step_hours": self.step_hours,
            "limit_seconds": self.limit_seconds,
        }
        variables = {k: v for k, v in os.environ.items() if not k.startswith("KAGGLE")} | {
            "KAGGLE_KERNEL_RUN_TYPE": "Batch",
            "TEST_MACHINE": json.dumps(machine),
            "PYTHONPATH": str(MACHINE),
            "TMPDIR": str(version.root / "tmp"),
        }
        with subprocess.Popen(
            [sys.executable, "-u", MACHINE / "execute.py", file, self.runner],
            cwd=version.root / "working",
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            # The extra seconds allow for a loaded machine, since the kit's margin is a share of the limit.
            (timer := threading.Timer((self.limit_seconds or 600) + 10, process.terminate)).start()
            for line in process.stdout:
                version.note(line)
        timer.cancel()
        version.note(state={0: "COMPLETE", -15: "CANCEL_ACKNOWLEDGED"}.get(process.returncode, "ERROR"))

    def ListKernelSessionOutput(self, body):
        version, start = self.version(body), int(body.get("pageToken", 0))
        working = version.root / "working"
        paths = [path for path in sorted(working.rglob("*"), reverse=True) if path.is_file()]
        files = [(path.relative_to(working).as_posix(), path) for path in paths]
        files += [(name, paths[0]) for name in self.odd_names]
        return {
            "files": [
                {"fileName": name, "url": f"{self.url}/file?{urlencode({'signed': path})}"}
                for name, path in files[start : start + 2]
            ],
            "nextPageToken": str(start + 2) if files[start + 2 :] else "",
            "log": "" if start else json.dumps(events(version.log)),
        }


def events(lines):
    return [{"stream_name": "stdout", "time": 1.5, "data": line} for line in lines]


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def reply(self, code, content, kind="application/json", missing=0):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content) + missing))
        self.send_header("Retry-After", "77" if code == 429 else "")
        self.end_headers()
        self.wfile.write(content)

    def fault(self, method):
        self.server.calls.append(method)
        if isinstance(fault := self.server.fault(method), int):
            self.reply(fault, {"error": {"code": fault, "message": f"No: {self.headers['Authorization']}"}})
        self.close_connection = bool(fault)
        return fault

    def do_GET(self):
        assert "Authorization" not in self.headers
        content = Path(parse_qs(urlparse(self.path).query)["signed"][0]).read_bytes()
        if (fault := self.fault("download")) == "lost":
            self.reply(200, content[:1], "application/octet-stream", missing=len(content))
        elif not fault:
            self.reply(200, content, "application/octet-stream")

    def do_POST(self):
        server, method = self.server, self.path.rpartition("/")[2]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (fault := self.fault(method)) not in (None, "lost"):
            return None
        basic = base64.b64encode(f"{USER}:{KEY}".encode()).decode()
        allowed = [f"Basic {basic}", *(f"Bearer {token}" for token in server.tokens)]
        if self.headers["Authorization"] not in allowed and method != "GenerateAccessToken":
            return self.reply(401, {"code": 401, "message": "Unauthenticated"})
        try:
            if method == "GetKernelSessionLogsStream":
                return self.stream(server.version(body), is_cut=bool(fault))
            answer = getattr(server, method)(body)
        except DeniedError:
            return self.reply(403, {"code": 403, "message": "Permission 'kernels.get' was denied"})
        return None if fault else self.reply(200, answer)

    def stream(self, version, is_cut):
        if version.has_ended:
            return self.reply(200, events(version.log))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

        def send(data):
            chunk = f": ping\n\ndata: {data}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

        sent, has_ended = 0, False
        with contextlib.suppress(ConnectionError):
            while not has_ended:
                with version.changed:
                    version.changed.wait_for(lambda sent=sent: version.log[sent:] or version.has_ended)
                    new, has_ended = version.log[sent:], version.has_ended
                for event in events(new):
                    send(json.dumps(event, ensure_ascii=False))
                sent += len(new)
                if is_cut and new:
                    return None
            send("END_OF_LOG")
            self.wfile.write(b"0\r\n\r\n")
        return None
