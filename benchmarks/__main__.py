"""Run workloads beside their peers: python -m benchmarks [--peers] [WORKLOAD...]

Without names it runs all those of the first environment, or with --peers those of the second.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
# Found by their text, since they cannot be imported in the other environment.
NEED_PEERS = [name for name in WORKLOADS if "\nNEEDS_PEERS = True" in (HERE / f"bench_{name}.py").read_text()]


def run(name):
    print(name, flush=True)
    # In the checkout, since /tmp may be RAM and hide the cost of a disk.
    (runs := HERE.parent / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runs) as scratch:
        for figure in importlib.import_module(f"benchmarks.bench_{name}").run(Path(scratch)):
            print(figure, flush=True)


def main(arguments):
    in_peers = "--peers" in arguments
    names = [name for name in arguments if name != "--peers"]
    names = names or [name for name in WORKLOADS if (name in NEED_PEERS) == in_peers]
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"unknown workloads {sorted(unknown)}; choose from {WORKLOADS}")
    if len(names) == 1:
        return run(names[0])
    # A process each: peers change global settings, such as torch's thread count.
    codes = [subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode for name in names]
    sys.exit(any(codes))


if __name__ == "__main__":
    main(sys.argv[1:])
