"""Replays requests through a native llama-server, driven as well as we know how."""

import json
import shlex
import signal
import threading
import time
import urllib.request
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from process import Cost, Process, Trial, free_port


def replay(server: Path, gguf: Path, slots: int, flags: str, trials: list[Trial], log: Path) -> tuple[Cost, list[str]]:
    """Each slot gets its own stretch of the sorted prompts, so that it reuses the most of its cached prefix."""
    slots = min(slots, len(trials))
    context = max(trial["prompt_tokens"] + trial["max_tokens"] for trial in trials) + 8
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    settings = f"--host 127.0.0.1 --port {port} -np {slots} -c {slots * context} --no-warmup --fit off {flags}"

    order = sorted(range(len(trials)), key=lambda index: json.dumps(trials[index]["messages"]))
    stretches = [deque(order[len(order) * slot // slots : len(order) * (slot + 1) // slots]) for slot in range(slots)]
    replies = [""] * len(trials)
    lock = threading.Lock()

    def take(slot: int) -> int | None:
        with lock:
            if stretches[slot]:
                return stretches[slot].popleft()
            longest = max(stretches, key=len)
            return longest.pop() if longest else None

    def work(slot: int) -> None:
        while (index := take(slot)) is not None:
            body = {key: trials[index][key] for key in ("messages", "max_tokens")}
            body |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "id_slot": slot, "cache_prompt": True}
            request = urllib.request.Request(
                f"{address}/v1/chat/completions", json.dumps(body).encode(), {"content-type": "application/json"}
            )
            with urllib.request.urlopen(request) as response:
                replies[index] = json.load(response)["choices"][0]["message"]["content"]

    process = Process([server, "-m", gguf, *shlex.split(settings)], log)
    try:
        wait_until_ready(address, process)
        with ThreadPoolExecutor(slots) as pool:
            list(pool.map(work, range(slots)))
    finally:
        # Killed, so that it is not charged for shutting down.
        process.child.kill()
    return process.wait(-signal.SIGKILL), replies


def wait_until_ready(address: str, process: Process) -> None:
    while process.child.poll() is None:
        try:
            urllib.request.urlopen(f"{address}/health").close()
            return
        except OSError:
            time.sleep(0.005)
    raise SystemExit(f"llama-server did not start:\n{process.log.read_text()[-3000:]}")
