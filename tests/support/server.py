"""A real `mlaserve serve` on a free loopback port."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-P", "-m", "mlaserve"]


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""  # without /v1; known once the server is ready

    @property
    def log(self):
        """Standard output and error so far, of every process."""
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern, timeout=300):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not ended, f"the server exited with status {self.process.returncode}:\n{self.log}"
            assert time.monotonic() < deadline, f"no {pattern!r} within {timeout} s:\n{self.log}"
            time.sleep(0.05)

    def get(self, path, **options):
        return httpx.get(self.url + path, timeout=300, trust_env=False, verify=False, **options)

    def post(self, path, body=None, **options):
        return httpx.post(self.url + path, json=body, timeout=300, trust_env=False, verify=False, **options)

    def complete(self, prompt, **fields):
        """The body of a successful, unstreamed completion."""
        response = self.post("/v1/completions", {"prompt": prompt} | fields)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name):
        """The sum over all labels of `vllm:name` or `mlaserve:name`."""
        values = re.findall(rf"^\w+:{name}{{.*}} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))


@contextlib.contextmanager
def serve(*arguments, wait=True, timeout=300, env=None, command=("serve",)):
    """Run `mlaserve serve ARGUMENTS --port 0`. With `wait=False`, return before it is ready (or if it never will be).

    The process is ended on leaving, if it has not ended by itself; its log stays readable until then.
    """
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        port = [] if "--port" in arguments else ["--port", "0"]
        line = [*COMMAND, *command, *map(str, arguments), *port]
        process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | (env or {}))
        server = Server(process, Path(log.name))
        try:
            if wait:
                server.url = server.wait_for_log(r"Serving .* at (https?://\S+)\n", timeout)[1]
            yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
