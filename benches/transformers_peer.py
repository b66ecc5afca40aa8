"""Replays requests through batched transformers, in a process of its own.

usage: transformers_peer.py MODEL bfloat16|float32 BATCH TRIALS.json REPLIES.json
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def main(name: str, dtype: str, batch_size: str, trials_file: str, replies_file: str) -> None:
    trials = json.loads(Path(trials_file).read_text())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    prompts = [
        tokenizer.apply_chat_template(trial["messages"], add_generation_prompt=True, return_dict=True)["input_ids"]
        for trial in trials
    ]
    if [len(prompt) for prompt in prompts] != [trial["prompt_tokens"] for trial in trials]:
        sys.exit("the two tokenizers disagree, so the work would not be the same")

    # Sorted by length, so that batches hold little padding.
    order = sorted(range(len(trials)), key=lambda index: len(prompts[index]))
    replies = [""] * len(trials)
    for start in range(0, len(order), int(batch_size)):
        batch = order[start : start + int(batch_size)]
        inputs = tokenizer.pad({"input_ids": [prompts[index] for index in batch]}, return_tensors="pt")
        with torch.inference_mode():
            tokens = model.generate(**inputs, do_sample=False, max_new_tokens=trials[0]["max_tokens"])
        texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for index, text in zip(batch, texts, strict=True):
            replies[index] = text
    Path(replies_file).write_text(json.dumps(replies))


if __name__ == "__main__":
    main(*sys.argv[1:])
