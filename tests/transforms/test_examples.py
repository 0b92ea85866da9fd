import json
import subprocess
import sys
from pathlib import Path

import tensoryard as ty
from tests.samples import image_folder

EXAMPLES = Path(__file__).parents[2] / "examples" / "vision"

# One launch for all three, since starting the ranks is most of the time.
ALL_THREE = f"""
import json, pathlib, sys
sys.path.insert(0, {str(EXAMPLES)!r})
import deit, segmentation, simclr, training

def main():
    options = ["table", "--size=32", "--batch-size=6", "--epochs=12"]
    losses = {{example.__name__: example.main(options) for example in (deit, simclr, segmentation)}}
    if training.dist.get_rank() == 0:
        print(json.dumps(losses))

training.launch(main)
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), "one that outlives the group may abort the exit"
"""


def test_the_vision_examples_learn_under_torchrun(tmp_path):
    ty.pack(
        image_folder(tmp_path / "photos", [f"class-{i % 6}/{i}.jpg" for i in range(12)]), tmp_path / "table"
    )
    (tmp_path / "job.py").write_text(ALL_THREE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "job.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    for name, losses in json.loads(job.stdout.splitlines()[-1]).items():
        assert sum(losses[-4:]) < sum(losses[:4]), name
