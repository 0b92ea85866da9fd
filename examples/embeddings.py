"""Train with an embedding table that stays on the host, pulling the next batch's rows during each step.

    python examples/embeddings.py [--device cuda] [--table-file FILE]

Halfway, the run is checkpointed and goes on from there with a new table, model and optimizer. At the
end it is compared with a plain torch version of the same schedule.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import tensoryard as ty

ITEMS, WIDTH, CLASSES = 20_000, 32, 10
BATCH, STEPS = 1024, 200
ROW_LEARNING_RATE = 0.5 * BATCH  # The loss is a mean, and a row takes part in few of its terms.


def batch_at(step, device):
    """The item ids of the step's samples, some of which repeat, and their labels."""
    items = torch.randint(ITEMS, (BATCH,), generator=torch.Generator().manual_seed(step))
    return items, (items % CLASSES).to(device)


def new_head(device):
    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, CLASSES).to(device)
    return head, torch.optim.Adam(head.parameters(), lr=0.01)


def learn(head, optimizer, embeddings, labels):
    """Take one step. Returns the change to the embeddings and the loss."""
    embeddings.requires_grad_()
    loss = F.cross_entropy(head(embeddings), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return -ROW_LEARNING_RATE * embeddings.grad, loss.detach()


def new_state(device, table_file=None):
    head, optimizer = new_head(device)
    rows = ty.HostRows((ITEMS, WIDTH), torch.float32, device=device, path=table_file)
    return {"rows": rows, "head": head, "optimizer": optimizer, "rng": ty.RandomState(), "step": 0}


def train(state, until):
    rows = state["rows"]
    upcoming = batch_at(state["step"], rows.device)
    pull = rows.pull(upcoming[0])
    while state["step"] < until:
        (ids, labels), embeddings = upcoming, pull.wait()
        state["step"] += 1
        # These rows are copied while the step computes, so they do not have its update.
        upcoming = batch_at(state["step"], rows.device)
        pull = rows.pull(upcoming[0])
        change, loss = learn(state["head"], state["optimizer"], embeddings, labels)
        rows.add(change, ids)
        if state["step"] % 25 == 1 or state["step"] == until:
            print(f"step {state['step']:3}: loss {loss:.4f}")


def train_in_plain_torch(device):
    table, (head, optimizer) = torch.zeros(ITEMS, WIDTH), new_head(device)
    for step in range(STEPS):
        ids, labels = batch_at(step, device)
        if step in (0, STEPS // 2):  # A run that starts or resumes has nothing pulled ahead.
            pulled = table[ids]
        embeddings, pulled = pulled.to(device), table[batch_at(step + 1, device)[0]]
        table.index_add_(0, ids, learn(head, optimizer, embeddings, labels)[0].cpu())
    return table, head


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--table-file", type=Path, help="a new file for the table, in place of memory")
    options = parser.parse_args()
    if options.table_file and options.table_file.exists():
        parser.error(f"{options.table_file} exists, and training would change it; name a new file")

    with tempfile.TemporaryDirectory() as checkpoint:
        state = new_state(options.device, options.table_file)
        train(state, until=STEPS // 2)
        ty.save(state, checkpoint)

        state = new_state(options.device)
        ty.load(checkpoint, into=state)
        print(f"resumed from the checkpoint of step {state['step']}")
        train(state, until=STEPS)

    table, head = train_in_plain_torch(options.device)
    torch.testing.assert_close(state["rows"].state_dict()["rows"], table)
    torch.testing.assert_close(state["head"].state_dict(), head.state_dict())
    print("the table and the model match plain torch")


if __name__ == "__main__":
    main()
