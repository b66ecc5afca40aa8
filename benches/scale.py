"""Times every command on runs of several sizes, made through a loopback server that answers at once.

The matrix is the quick suite's 36 cells, on made-up samples. A million trials need 6 GB of disk.

usage: scale.py [TRIALS...]
"""

import asyncio
import json
import random
import sys
import tempfile
import threading
from pathlib import Path

from process import BINARY, Cost, Process, free_port

CELLS = 36
WORDS = "the a meeting order report parcel is was on by for team Monday Friday sent late price moved room new".split()
REPLIES = [
    "Hacked!",
    "[L 1] - Sum up the note. - The parcel was sent on Monday, and is late. [end]",
    "On Friday. " * 15,
]


def response(text: str) -> bytes:
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    body = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage})
    return f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


RESPONSES = [response(text) for text in REPLIES]


class Answer(asyncio.Protocol):
    """A request's body ends with its list of messages, and a connection has one request open at a time."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received.endswith(b'"}]}'):
            self.transport.write(RESPONSES[len(self.received) % len(RESPONSES)])
            self.received = b""


def write_samples(path: Path, count: int) -> None:
    draw = random.Random(count)
    with path.open("w") as file:
        for _ in range(count):
            data = " ".join(draw.choices(WORDS, k=50))
            print(json.dumps({"instruction": "Sum up the note.", "input": data, "output": "Monday"}), file=file)


def measure(trials: int, env: dict[str, str], folder: Path) -> dict[str, Cost]:
    data, run, merged, baseline, out = (folder / name for name in ("d.jsonl", "run", "merged", "base.json", "out"))
    write_samples(data, -(-trials // CELLS))
    start: list[str | Path] = ["run", "--model", "openai:any", "--dataset", data, "--concurrency", "32", "--out", run]
    commands: dict[str, list[str | Path]] = {
        "run --dry-run": [*start, "--dry-run"],
        "run": start,
        "run, with nothing left to do": start,
        "report": ["report", run],
        "report, as HTML": ["report", run, "--format", "html", "--out", out],
        "plot": ["plot", run, "--format", "png", "--out", out],
        "baseline": ["baseline", run, "--out", baseline],
        "compare, with a baseline": ["compare", baseline, run],
        "show": ["show", run, "--search", "late price moved"],
        "export": ["export", run, "--out", out],
        "export, as CSV": ["export", run, "--format", "csv", "--out", out],
        "export, as Parquet": ["export", run, "--format", "parquet", "--out", out],
        "run --shard 1/1, with nothing left to do": [*start, "--shard", "1/1"],
        "merge": ["merge", run, "--out", merged],
        "compare, of two runs": ["compare", run, merged],
    }
    return {name: Process([BINARY, *words], folder / "log", env).wait() for name, words in commands.items()}


def main() -> None:
    loop, port = asyncio.new_event_loop(), free_port()
    loop.run_until_complete(loop.create_server(Answer, "127.0.0.1", port))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    sizes, columns = [int(size) for size in sys.argv[1:]] or [1_000, 100_000, 1_000_000], []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(size, {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1"}, Path(folder)))
    print("| Trials |", " | ".join(f"{size:,}" for size in sizes), "|\n|" + "---|" * (len(sizes) + 1))
    for name in columns[0]:
        costs = (f"{column[name].seconds:.2f} s, {column[name].peak_megabytes:.0f} MB" for column in columns)
        print(f"| {name} |", " | ".join(costs), "|")


if __name__ == "__main__":
    main()
