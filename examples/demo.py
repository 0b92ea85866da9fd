"""What `make demo` runs: python examples/demo.py OUT [FOLDER | fashion-mnist]"""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from prepare import prepare
from speed import compare

import tensoryard as ty

TRAIN = Path(__file__).with_name("train.py")
GLOBAL_BATCH, EPOCHS = 48, 3


def torchrun(ranks, tables, checkpoints, *options, dies=False):
    """Run train.py, echo what it prints, and return its `name: value` lines."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", TRAIN, tables / "train", tables / "test", checkpoints]
    command += [f"--global-batch={GLOBAL_BATCH}", f"--epochs={EPOCHS}", *options]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    said = {}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as job:
            for line in job.stdout:
                print("  " + line, end="", flush=True)
                said[line.split()[0].rstrip(":")] = line
        log.seek(0)
        errors = log.read()
    if ("SIGKILL" not in errors) if dies else job.returncode:
        sys.exit(f"{errors}\ntorchrun ended with code {job.returncode}")
    return said


def conclude(holds, claim):
    print(f"{'OK' if holds else 'FAILED'}: {claim}")
    if not holds:
        sys.exit(1)


def main(out, source=None):
    tables = Path(out)
    unbroken, killed = tables / "checkpoints-unbroken", tables / "checkpoints-killed"
    for folder in (unbroken, killed):
        shutil.rmtree(folder, ignore_errors=True)
    print(f"Packing into {tables}")
    try:
        prepare(tables, source)
    except (ty.Error, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")

    print("\nTraining on 2 ranks")
    first = torchrun(2, tables, unbroken)
    folder = source if source and Path(source).is_dir() else None
    ours, peer = compare(ty.open(tables / "train"), folder)
    print(f"  loading alone: {ours:,.0f} samples/s; a DataLoader: {peer:,.0f} samples/s")

    for ranks in (1, 3):
        print(f"\nEvaluating the same weights on {ranks} rank{'s' * (ranks > 1)}")
        conclude(
            torchrun(ranks, tables, unbroken)["accuracy"] == first["accuracy"], "the same accuracy as on 2"
        )

    steps = math.ceil(len(ty.open(tables / "train")) / GLOBAL_BATCH)
    saved = steps + max(1, steps // 3)
    last = saved + steps // 4
    print(f"\nTraining again on 2 ranks, saving at step {saved} and killed after step {last}, in epoch 1")
    torchrun(2, tables, killed, f"--save-every={saved}", f"--die-at={last}", dies=True)
    print("\nResuming on 3 ranks")
    resumed = torchrun(3, tables, killed)
    same_batches = "resumed" in resumed and resumed["fingerprint"] == first["fingerprint"]
    conclude(same_batches, "it saw exactly the batches of the unbroken run")


if __name__ == "__main__":
    main(*sys.argv[1:])
