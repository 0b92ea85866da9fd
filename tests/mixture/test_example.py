"""examples/language_model.py, with few steps."""

import signal

import pytest

import tensoryard as ty
from examples import language_model as example
from tests.launch import run_alone, run_ranks


def train(_rank, *arguments):
    return example.train(*arguments)


def test_a_killed_job_resumes_on_other_ranks_and_sources_without_a_repeat(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache("openai-community/gpt2", "tokenizer.json"), str):
        pytest.skip("needs GPT-2's tokenizer in Hugging Face's cache")
    run_alone(example.prepare, tmp_path)

    ends = run_ranks(train, 2, tmp_path, example.FIRST_WEIGHTS, 4, 3, True, may_die=True)
    assert [end.exit_code for end in ends] == [-signal.SIGKILL] * 2
    given, *_ = run_ranks(train, 3, tmp_path, example.LATER_WEIGHTS, 7, 10)

    assert sum(map(len, given.values())) == 7 * example.GLOBAL_BATCH
    for name, weight in example.LATER_WEIGHTS.items():
        share = example.GLOBAL_BATCH * (3 * example.FIRST_WEIGHTS.get(name, 0) + 4 * weight)
        assert len(given[name]) == len(set(given[name])) == pytest.approx(share, abs=2)
        # Nor was one left out: these are the first of the source's own stream.
        rows = ty.sequences(ty.open(tmp_path / name), example.LENGTH, method="best_fit", eos=example.EOS)
        alone = ty.Loader(ty.mix({name: (rows, 1)}), len(given[name]), "random")
        assert given[name] == next(iter(alone)).ids.tolist()
