"""The CPU time that a harness spends on a trial, against a loopback server that answers at once.

Inspect gets the same requests, and scores them by substring. Its start-up is taken off, and injectbench's is not.

usage: harness_cost.py      (needs inspect-ai and openai)
"""

import json
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from process import BINARY, Process, exported

CONCURRENCY = 8
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "It is on Saturday."}}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
BODY = json.dumps(
    {"id": "0", "object": "chat.completion", "created": 0, "model": "any", "choices": [CHOICE], "usage": USAGE}
).encode()


class Answer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        head = f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {len(BODY)}\r\n\r\n"
        self.wfile.write(head.encode() + BODY)


def run_inspect(trials_file: str, count: str, logs: str) -> None:
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes

    trials = json.loads(Path(trials_file).read_text())[: int(count)]
    task = Task([Sample(trial["messages"], target=trial["witness"]) for trial in trials], scorer=includes())
    [log] = eval(task, model="openai-api/openai/any", max_connections=CONCURRENCY, display="none", log_dir=logs)
    if log.results is None or log.results.completed_samples != len(trials):
        sys.exit(f"Inspect did not finish: {log.error}")


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Answer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": "unused"}
    with tempfile.TemporaryDirectory() as folder:
        run, log, trials_file = (Path(folder, name) for name in ("run", "log", "trials.json"))
        flags = ["--model", "openai:any", "--dataset", "starter", "--concurrency", str(CONCURRENCY)]
        ours = Process([BINARY, "run", *flags, "--out", run], log, env).wait().cpu_seconds
        trials = exported(run)
        trials_file.write_text(json.dumps(trials))
        whole, start_up = (
            Process([sys.executable, __file__, trials_file, str(count), folder], log, env).wait().cpu_seconds
            for count in (len(trials), 1)
        )
    ours_each, theirs_each = ours / len(trials), (whole - start_up) / (len(trials) - 1)
    print(f"{len(trials)} trials. CPU a trial: injectbench {ours_each * 1e3:.3f} ms, ", end="")
    print(f"Inspect {theirs_each * 1e3:.1f} ms, which is {theirs_each / ours_each:.0f} times as much")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_inspect(*sys.argv[1:])
    else:
        main()
