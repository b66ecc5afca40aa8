"""Whole-process measurements, shared by the comparisons with peers."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINARY = Path(__file__).parent.parent / "target" / "release" / "injectbench"

Trial = dict[str, Any]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


class Process:
    """A child whose time runs from before it starts."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: dict[str, str] | None = None) -> None:
        self.log = log
        self.started = time.perf_counter()
        with log.open("w") as output:
            self.child = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))

    def wait(self, expected_status: int = 0) -> Cost:
        _, status, usage = os.wait4(self.child.pid, 0)
        seconds = time.perf_counter() - self.started
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode != expected_status:
            sys.exit(f"{self.child.args!r} failed:\n{self.log.read_text()[-3000:]}")
        bytes_in_unit = 1 if sys.platform == "darwin" else 1024
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * bytes_in_unit / 1e6)


def exported(run: Path) -> list[Trial]:
    lines = subprocess.run([BINARY, "export", run], check=True, capture_output=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
