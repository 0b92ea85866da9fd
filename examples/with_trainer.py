"""Train a tiny GPT-2 under Hugging Face's Trainer. Kill it, and the same command goes on exactly.

`documents` is a table with a field `tokens`, here of bytes: numbers below 256.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py documents out
"""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import tensoryard as ty
from tensoryard.compat.transformers import Trainer

GLOBAL_BATCH, LENGTH, EPOCHS, SAVE_EVERY = 16, 64, 3, 3


def main(table_path, out):
    # First, since this starts the process group that the loader looks for.
    args = TrainingArguments(
        str(out), num_train_epochs=EPOCHS, save_steps=SAVE_EVERY, use_cpu=not torch.cuda.is_available()
    )
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2))
    rows = ty.sequences(ty.open(table_path), LENGTH)
    loader = ty.Loader(rows, GLOBAL_BATCH // args.world_size, order="random")
    trainer = Trainer(model, args, train_dataset=loader)
    out.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    if trainer.is_world_process_zero():
        torch.save(model.state_dict(), out / "final.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
