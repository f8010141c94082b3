"""Trains under Hugging Face's Trainer, as docs/pytorch.md shows. Give it a backend and a folder."""

import json
import sys

import torch
import transformers

import tensorferry.torch  # noqa: F401

backend, folder = sys.argv[1:]
torch.distributed.init_process_group(backend)
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=8)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
arguments = transformers.TrainingArguments(
    folder, max_steps=3, learning_rate=0.1, logging_steps=1, report_to=[], use_cpu=True
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
with torch.profiler.profile() as profile:
    trainer.train()
assert f"{backend}:all_reduce" in {event.name for event in profile.events()}
if torch.distributed.get_rank() == 0:
    print("losses", json.dumps([entry["loss"] for entry in trainer.state.log_history[:3]]))
torch.distributed.destroy_process_group()
