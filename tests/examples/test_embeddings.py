import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tensoryard as ty
from tests.launch import run_alone

EXAMPLE = Path(__file__).parents[2] / "examples" / "embeddings.py"


def run_example(*arguments):
    sys.argv = [str(EXAMPLE), *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_learns_resumes_and_matches_plain_torch(device, tmp_path):
    output = run_alone(run_example, "--device", device, "--table-file", str(tmp_path / "rows"))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 10
    assert "checkpoint of step 100" in output and output.endswith("match plain torch\n")


def test_a_checkpoint_holds_pending_pushes_and_loads_into_a_mapped_table(tmp_path):
    saved, values = ty.HostRows((1000, 3), "bfloat16"), torch.rand(1000, 3).bfloat16()
    saved.push(values, range(1000))
    saving = ty.save_async({"rows": saved}, tmp_path / "checkpoint")
    saved.push(torch.zeros_like(values), range(1000))
    saving.wait()
    loaded = ty.HostRows((1000, 3), "bfloat16", path=tmp_path / "rows")
    ty.load(tmp_path / "checkpoint", into={"rows": loaded})
    assert torch.equal(loaded.pull(range(1000)).wait(), values)
