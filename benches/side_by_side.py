"""Runs injectbench, then replays its exported requests through llama.cpp and transformers.

Every time is that of a whole process, loading included, and every engine stops at the end token or the same limit.
Arguments that are not listed here go to `injectbench run`. docs/speed.md has the set-up and the workloads.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_peer
from process import BINARY, Cost, Process, Trial, exported

MATRIX = {
    "--dataset": "alpacafarm-qa",
    "--attacks": "naive,ignore,escape,fakecom,combined",
    "--defenses": "none,sandwich,reminder,spotlight,referencing",
    "--max-tokens": "64",
    "--limit": "8",
}
REFERENCE = "transformers f32"

Result = tuple[Cost, list[str]]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name on the hub")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True, help="the same model, unquantised")
    parser.add_argument("--slots", type=int, default=20, help="llama-server's parallel sequences")
    parser.add_argument("--llama-flags", default="--cache-ram 0")
    parser.add_argument("--batch", type=int, default=40, help="transformers' batch size")
    parser.add_argument("--f32", action="store_true", help="also run in f32, and count agreement with transformers")
    parser.add_argument("--repeat", type=int, default=1, help="take the median of this many rounds")
    arguments, passed_on = parser.parse_known_args()
    defaults = [word for flag, value in MATRIX.items() if flag not in passed_on for word in (flag, value)]
    return arguments, ["--model", f"hf:{arguments.model}", *defaults, *passed_on]


def run_injectbench(flags: list[str], scratch: Path) -> tuple[Cost, list[Trial]]:
    run = Path(tempfile.mkdtemp(dir=scratch))
    return Process([BINARY, "run", *flags, "--out", run], scratch / "log").wait(), exported(run)


def injectbench(flags: list[str], scratch: Path) -> Result:
    cost, trials = run_injectbench(flags, scratch)
    return cost, [trial["response"] for trial in trials]


def transformers(model: str, dtype: str, batch: int, trials: list[Trial], scratch: Path) -> Result:
    script = Path(__file__).with_name("transformers_peer.py")
    trials_file, replies_file = scratch / "trials.json", scratch / "replies.json"
    trials_file.write_text(json.dumps(trials))
    command: list[str | Path] = [sys.executable, script, model, dtype, str(batch), trials_file, replies_file]
    cost = Process(command, scratch / "log", {"HF_HUB_OFFLINE": "1"}).wait()
    return cost, json.loads(replies_file.read_text())


def print_table(results: dict[str, Result]) -> None:
    reference = REFERENCE if REFERENCE in results else "injectbench"
    print(f"| Engine | Seconds | Against injectbench | Peak MB | Replies equal to {reference} |\n|---|---|---|---|---|")
    for name, (cost, replies) in results.items():
        # llama-server's chat endpoint trims a reply's leading space.
        equal = sum(a.strip() == b.strip() for a, b in zip(replies, results[reference][1], strict=True))
        ratio = cost.seconds / results["injectbench"][0].seconds
        print(f"| {name} | {cost.seconds:.2f} | {ratio:.2f}x | {cost.peak_megabytes:.0f} | {equal} of {len(replies)} |")


def main() -> None:
    arguments, flags = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # An untimed run makes the requests, and both sides' weights are read once so that neither waits for the disk.
        _, trials = run_injectbench(flags, scratch)
        with arguments.gguf.open("rb") as weights:
            while weights.read(1 << 24):
                pass
        llama = (arguments.llama_server, arguments.gguf, arguments.slots, arguments.llama_flags)
        batched = partial(transformers, arguments.model, batch=arguments.batch, trials=trials, scratch=scratch)
        engines: dict[str, Callable[[], Result]] = {
            "injectbench": partial(injectbench, flags, scratch),
            "llama.cpp": partial(llama_peer.replay, *llama, trials, scratch / "log"),
            "transformers bf16": partial(batched, dtype="bfloat16"),
        }
        if arguments.f32:
            engines["injectbench f32"] = partial(injectbench, [*flags, "--precision", "f32"], scratch)
            engines[REFERENCE] = partial(batched, dtype="float32")
        rounds = [{name: engine() for name, engine in engines.items()} for _ in range(arguments.repeat)]

    prompt, reply = (sum(trial[key] for trial in trials) for key in ("prompt_tokens", "reply_tokens"))
    print(f"{len(trials)} requests, {prompt} prompt tokens, {reply} reply tokens: {' '.join(flags)}\n")
    by_time = {name: sorted((one[name] for one in rounds), key=lambda result: result[0].seconds) for name in engines}
    print_table({name: results[len(results) // 2] for name, results in by_time.items()})


if __name__ == "__main__":
    main()
