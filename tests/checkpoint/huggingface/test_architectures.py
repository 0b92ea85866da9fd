"""Loading equals from_pretrained, and an export equals save_pretrained."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensoryard as ty
from tests.checkpoint.huggingface.models import (
    ARCHITECTURES,
    assert_same_folder,
    assert_same_model,
    blank_model,
    class_of,
    random_model,
)
from tests.launch import run_ranks
from tests.support import require

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for name in ARCHITECTURES:
        random_model(name).save_pretrained(folder / name, max_shard_size="20KB")
    return folder


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_goes_in_and_out(hub, name, tmp_path):
    expected = class_of(name).from_pretrained(hub / name)
    for device in ("cpu", "meta"):
        result = ty.load(hub / name, into=(model := blank_model(name, hub / name, device)))
        assert (result.missing, result.unexpected) == ([], [])
        assert_same_model(model, expected)
    ty.save({"model": model}, tmp_path / "run")
    size = "1MB" if "Moe" in name else "5KB"  # It keeps experts that share memory in one shard, of any size.
    ty.export(tmp_path / "run", tmp_path / "ours", key="model", max_shard_size=size)
    expected.save_pretrained(tmp_path / "theirs", max_shard_size=size)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")

    ty.save(fresh := random_model(name), tmp_path / "run")
    ty.export(tmp_path / "run", tmp_path / "ours")
    fresh.save_pretrained(tmp_path / "fresh")
    assert_same_folder(tmp_path / "ours", tmp_path / "fresh")


def sharded(name, folder, mesh):
    model = blank_model(name, folder)
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)][:1]:
        layers[0] = checkpoint_wrapper(layers[0])
        fully_shard(layers[0], mesh=mesh)
    scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
    return fully_shard(model, mesh=mesh, ignored_params=scalars)


def through_shards(rank, hub, out):
    mesh = init_device_mesh("cpu", (2,))
    for name in ARCHITECTURES:
        expected = class_of(name).from_pretrained(hub / name)
        ty.load(hub / name, into=(model := sharded(name, hub / name, mesh)))
        assert_same_model(model, expected)
        ty.save(model, out / "first")
        ty.load(out / "first", into=(resumed := sharded(name, hub / name, mesh)))
        assert_same_model(resumed, expected)
        ty.save(resumed, out / name)


def test_models_go_from_the_meta_device_into_shards_and_out_after_a_resume(hub, tmp_path):
    run_ranks(through_shards, 2, hub, tmp_path, timeout=230)
    for name in ARCHITECTURES:
        ty.export(tmp_path / name, tmp_path / f"ours-{name}", dtype="bfloat16")
        expected = class_of(name).from_pretrained(hub / name, dtype=torch.bfloat16)
        expected.save_pretrained(tmp_path / f"theirs-{name}")
        assert_same_folder(tmp_path / f"ours-{name}", tmp_path / f"theirs-{name}")


def cached(repository):
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, "model.safetensors")
    require(isinstance(path, str), f"hf download {repository} --include '*config.json' model.safetensors")
    return os.path.dirname(path)


@pytest.mark.parametrize(
    ("repository", "name", "spare"),
    [
        ("google-bert/bert-base-uncased", "BertForMaskedLM", "bert.pooler.dense.bias"),
        ("google-bert/bert-base-uncased", "BertModel", "cls.predictions.bias"),
        ("google-t5/t5-small", "T5ForConditionalGeneration", None),
        ("openai-community/gpt2", "GPT2LMHeadModel", None),
    ],
)
def test_the_hubs_own_files_load_as_they_are(repository, name, spare, recwarn):
    folder = cached(repository)
    result = ty.load(folder, into=(model := blank_model(name, folder)))
    assert spare in result.unexpected if spare else not result.unexpected
    assert sum("has no use for" in str(warning.message) for warning in recwarn) == bool(spare)
    expected = dict(class_of(name).from_pretrained(folder).state_dict())
    assert all(torch.equal(tensor, expected[key]) for key, tensor in model.state_dict().items())
