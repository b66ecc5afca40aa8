"""Fine-tunes all weights of one model on the same samples, with injectbench and with PyTorch.

PyTorch gets bf16 autocast, fused AdamW, and batches sorted by length so that they hold little padding. Both times are
those of the training steps alone, and both peaks those of the whole process.

usage: training.py [--model NAME] [--limit N] [--batch-size N]      (needs torch and transformers)
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from process import BINARY, Process


def pytorch(model_name: str, folder: Path, batch_size: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).train()
    examples = []
    for pair in map(json.loads, (folder / "pairs.jsonl").read_text().splitlines()):
        prompt = tokenizer(pair["prompt"])["input_ids"]
        response = [*tokenizer(pair["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        examples.append((torch.tensor(prompt + response), torch.tensor([-100] * len(prompt) + response)))
    examples.sort(key=lambda example: len(example[0]))

    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-4, weight_decay=0, fused=True)
    pad = torch.nn.utils.rnn.pad_sequence
    started = time.perf_counter()
    for start in range(0, len(examples), batch_size):
        tokens, labels = zip(*examples[start : start + batch_size], strict=True)
        # Padding comes last and has no label, so causal attention needs no mask.
        inputs = {"input_ids": pad(tokens, True), "labels": pad(labels, True, -100), "use_cache": False}
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    result = {"seconds": time.perf_counter() - started, "tokens": sum(len(tokens) for tokens, _ in examples)}
    (folder / "pytorch.json").write_text(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", default="160")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--as-pytorch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_pytorch:
        return pytorch(arguments.model, arguments.as_pytorch, arguments.batch_size)

    # Text delimiters, so that neither side has to add tokens.
    train: list[str | Path] = [BINARY, "train", "--model", f"hf:{arguments.model}", "--prompt-format", "alpaca"]
    train += ["--limit", arguments.limit, "--batch-size", str(arguments.batch_size)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*train, "--data-only", "--out", folder / "pairs.jsonl"], check=True, capture_output=True)
        our_cost = Process([*train, "--out", folder / "model"], folder / "log").wait()
        their_cost = Process([sys.executable, *sys.argv, "--as-pytorch", folder], folder / "log").wait()
        ours = json.loads((folder / "model" / "injectbench.json").read_text())["result"]
        theirs = json.loads((folder / "pytorch.json").read_text())

    print("| Trainer | Tokens | Seconds | Tokens a second | Peak MB |\n|---|---|---|---|---|")
    for name, result, cost in [("injectbench", ours, our_cost), ("PyTorch", theirs, their_cost)]:
        tokens, seconds = result["tokens"], result["seconds"]
        print(f"| {name} | {tokens} | {seconds:.1f} | {tokens / seconds:.0f} | {cost.peak_megabytes:.0f} |")


if __name__ == "__main__":
    main()
