import subprocess
import sys
from pathlib import Path

import pytest

from tests.namespace import require_isolation
from tests.samples import image_folder

pytestmark = pytest.mark.peers
EXAMPLE = Path(__file__).parents[2] / "examples" / "imagenet.py"


def test_it_trains_natively_under_torchrun(tmp_path):
    pytest.importorskip("torchvision")
    require_isolation()
    image_folder(
        tmp_path, [f"train/{n % 3}/{n}.jpg" for n in range(8)] + [f"val/{n}/0.jpg" for n in range(3)]
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--epochs=2", "--batch-size=2", "--size=32", "--arch=shufflenet_v2_x0_5"]
    ended = subprocess.run(
        [*launcher, "--nproc-per-node=2", EXAMPLE, tmp_path, *options], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "epoch 1: trained on 8 images; of 3 others" in ended.stdout and "torch's speed" not in ended.stderr
