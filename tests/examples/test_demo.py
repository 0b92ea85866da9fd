import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.samples import image_folder

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.mark.timeout(400)
def test_the_demo_trains_evaluates_and_resumes(tmp_path):
    photos = image_folder(tmp_path / "photos", [f"{i % 3}/{i}.jpg" for i in range(131)])
    demo = subprocess.run([sys.executable, DEMO, tmp_path / "out", photos], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.count("OK: ") == 3 and "samples/s" in demo.stdout and " of 26)" in demo.stdout
    assert re.search(r"loading alone: [1-9][\d,]* samples/s; a DataLoader: [1-9]", demo.stdout)
