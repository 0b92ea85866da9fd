"""Packed documents under our Trainer, and under TRL's trainers."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensoryard as ty
from tensoryard import transforms as T
from tests.compat.frameworks import support
from tests.samples import table_of

transformers = pytest.importorskip("transformers")
datasets, peft, tokenizers, trl = map(pytest.importorskip, ["datasets", "peft", "tokenizers", "trl"])
Trainer = pytest.importorskip("tensoryard.compat.transformers").Trainer
pytestmark = [pytest.mark.peers, pytest.mark.timeout(700)]

VOCABULARY, TOKENS = 64, ty.Array("int32", (None,))
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {**SIZES, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
APART = {
    "llama": ATTENTION,
    "qwen3_moe": {**ATTENTION, **EXPERTS},
    "gpt2": {**SIZES, "n_head": 2},
    "llava": {
        "text_config": {"model_type": "llama", **ATTENTION},
        "vision_config": {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
    },
    "qwen3_vl": {
        "text_config": {**ATTENTION, "head_dim": 16, "rope_parameters": ROPE},
        "vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}
TOGETHER = {
    "qwen3_next": {
        **ATTENTION,
        **EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
    "lfm2": {**ATTENTION, "layer_types": ["conv", "full_attention"]},
    "mamba": SIZES,
    "bloom": {**SIZES, "n_head": 2},
    "mpt": {**SIZES, "n_heads": 2},
}


class SFT(Trainer, trl.SFTTrainer):
    pass


class DPO(Trainer, trl.DPOTrainer):
    pass


def model_of(kind="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(APART | TOGETHER)[kind])
    has_images = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    return auto.from_config(config)


model_of()  # Imports, once for all forks.


def tokenizer():
    words = tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1} | {str(n): n for n in range(2, VOCABULARY)})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<eos>"
    )


def chats(count, size=None):
    """Each has five labels, so that a mean over tokens is also a mean over chats."""
    rng = np.random.default_rng(0)
    tokens = [rng.integers(2, VOCABULARY, size or rng.integers(6, 14)).tolist() for _ in range(count)]
    return [{"input_ids": each, "labels": [-100] * (len(each) - 5) + each[-5:]} for each in tokens]


def packed(records):
    names = list(records[0])
    return table_of(dict.fromkeys(names, TOKENS), [[record[name] for record in records] for name in names])


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {"use_cpu": True, "disable_tqdm": True, "bf16": False, "gradient_checkpointing": False}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 0.01}
    return kind(str(folder), **usual | sizes | {"save_strategy": "no"} | options)


def loss_alone(model, records):
    with torch.no_grad():
        losses = [model.eval()(**{k: torch.tensor([v]) for k, v in each.items()}).loss for each in records]
    return float(np.mean(losses))


def weights(trainer):
    return {name: weight.detach() for name, weight in trainer.model.named_parameters()}


def run_evaluations(folder):
    """Eleven rows of two chats each."""
    args, model, records = arguments(folder), model_of(), chats(22, size=8)
    rows, results = ty.sequences(packed(records), 16, "input_ids"), {"alone": loss_alone(model, records)}
    for flatten in False, True:
        for pad, size in (False, 2), (False, 5), (True, 1), (True, 2):
            loader = ty.Loader(rows, size, pad=pad, batch_transforms=[T.Flatten()] * flatten)
            results[flatten, pad, size] = Trainer(model, args).evaluate(loader)["eval_loss"]
    args = arguments(folder, trl.SFTConfig)
    trainer = SFT(model, args, train_dataset=ty.Loader(rows, 2), processing_class=tokenizer())
    results["SFT"] = trainer.evaluate(ty.Loader(rows, 2))["eval_loss"]
    return results


def run_beside_datasets(folder):
    """The weights and the evaluation's loss of each job: on a loader, and by TRL alone on a dataset."""
    rng, results = np.random.default_rng(1), {}
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    pairs = [
        {name: rng.integers(2, VOCABULARY, rng.integers(2, 6)).tolist() for name in names} for _ in range(12)
    ]
    words = [{name[:-4]: " ".join(map(str, ids)) + " " for name, ids in pair.items()} for pair in pairs]
    for pair in pairs:  # TRL appends the eos.
        pair["chosen_ids"].append(1)
        pair["rejected_ids"].append(1)
    jobs = {
        "SFT": (trl.SFTConfig, (SFT, packed(chats(12))), (trl.SFTTrainer, chats(12))),
        "DPO": (trl.DPOConfig, (DPO, packed(pairs)), (trl.DPOTrainer, words)),
    }
    splitting = tokenizer()
    splitting.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    for name, (config, *runs) in jobs.items():
        results[name] = []
        for kind, data in runs:
            args = arguments(folder, config, num_train_epochs=1, train_sampling_strategy="sequential")
            data = ty.Loader(data, 2) if isinstance(data, ty.Table) else datasets.Dataset.from_list(data)
            models = [model_of() for _ in range(1 + (name == "DPO"))]
            trainer = kind(
                *models, args=args, train_dataset=data, eval_dataset=data, processing_class=splitting
            )
            trainer.train()
            results[name].append((weights(trainer), trainer.evaluate()["eval_loss"]))
    uneven = ty.Loader(packed(pairs[:11]), 2)
    trainer = DPO(model_of(), model_of("gpt2"), args, train_dataset=uneven, processing_class=splitting)
    whole = ty.Loader(packed(pairs[:11]), 11, world_size=1)
    results["DPO, uneven"] = [trainer.evaluate(loader)["eval_loss"] for loader in (uneven, whole)]
    return results


class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        if state.global_step == 5:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def run_lora(folder, callbacks=None, resume=None):
    args = arguments(folder, trl.SFTConfig, num_train_epochs=3, save_strategy="steps", save_steps=2)
    trainer = SFT(
        model_of(),
        args,
        train_dataset=ty.Loader(ty.sequences(packed(chats(30)), 32, "input_ids"), 2, "random"),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language models")
    programs = {
        "evaluations": partial(run_evaluations, folder),
        "beside datasets": partial(run_beside_datasets, folder),
        "unbroken": partial(run_lora, folder / "unbroken"),
        "killed": partial(run_lora, folder / "broken", [Kill()]),
        "resumed": partial(run_lora, folder / "broken", resume=True),
    }
    return support.run_programs(2, __name__, programs)


def test_the_loss_on_two_ranks_is_that_of_the_documents_alone(runs):
    for own in runs:
        losses = own["evaluations"]
        assert losses == pytest.approx(dict.fromkeys(losses, losses["alone"]), rel=1e-5)


@pytest.mark.parametrize("job", ["SFT", "DPO"])
def test_trl_trains_on_a_loader_as_on_a_dataset(runs, job):
    for own in runs:
        ours, theirs = own["beside datasets"][job]
        torch.testing.assert_close(ours, theirs)
        assert not torch.equal(ours[0]["lm_head.weight"], model_of().lm_head.weight)


def test_dpo_evaluates_uneven_batches(runs):
    for own in runs:
        uneven, whole = own["beside datasets"]["DPO, uneven"]
        assert uneven == pytest.approx(whole, rel=1e-5)


def test_chat_tuning_with_lora_is_killed_and_resumed(runs):
    for own in runs:
        assert own["killed"] == -signal.SIGKILL
        torch.testing.assert_close(own["resumed"], own["unbroken"], rtol=0, atol=0)
        assert all(weight.any() for name, weight in own["resumed"].items() if "lora_B" in name)


@pytest.mark.parametrize("kind", APART)
def test_documents_stay_apart_with_and_without_the_trainer(kind, tmp_path):
    model, records = model_of(kind), chats(6)
    loader, alone = ty.Loader(ty.sequences(packed(records), 40, "input_ids"), 9), loss_alone(model, records)
    (batch,) = loader
    assert model(**batch).loss.item() == pytest.approx(alone, rel=1e-5)
    assert Trainer(model, arguments(tmp_path)).evaluate(loader)["eval_loss"] == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", TOGETHER)
def test_a_model_whose_documents_see_each_other_is_refused(kind, dtype, tmp_path):
    model, rows = model_of(kind).to(dtype), ty.sequences(packed(chats(6)), 40, "input_ids")
    with pytest.raises(ValueError, match=f"in this {kind} model the documents .* see each other"):
        Trainer(model, arguments(tmp_path), train_dataset=ty.Loader(rows, 9)).train()
    meant = ty.Loader(rows.drop(["position_ids"]), 9)
    assert Trainer(model, arguments(tmp_path)).evaluate(meant)["eval_loss"] > 0


def test_a_collator_of_sequences_is_refused(tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    loader = ty.Loader(ty.sequences(packed(chats(6)), 40, "input_ids"), 2)
    with pytest.raises(ValueError, match="leave data_collator out"):
        Trainer(model_of(), arguments(tmp_path), collator, loader).train()


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ({"labels": "completion_mask"}, {}, "would train on the prompts"),
        ({"input_ids": "text"}, {}, "tokenise while packing"),
        ({}, {"packing": True}, "ty.sequences"),
        ({}, {"max_length": 4}, "max_length=None"),
    ],
)
def test_what_trl_would_do_to_a_dataset_is_not_left_undone(names, options, message, tmp_path):
    loader, args = ty.Loader(packed(chats(6)).rename(names), 2), arguments(tmp_path, trl.SFTConfig, **options)
    with pytest.raises(ValueError, match=message):
        SFT(model_of(), args, train_dataset=loader, processing_class=tokenizer()).train()


def test_trls_other_ways_are_refused(tmp_path):
    class Reward(Trainer, trl.RewardTrainer):
        pass

    given = {"train_dataset": ty.Loader(packed(chats(6)), 2), "processing_class": tokenizer()}
    with pytest.raises(TypeError, match="only SFTTrainer and DPOTrainer"):
        Reward(model_of(), **given)
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        DPO(
            model_of(), model_of(), arguments(tmp_path, trl.DPOConfig, precompute_ref_log_probs=True), **given
        )
    with pytest.raises(ValueError, match="prompt_ids"):
        DPO(model_of(), model_of(), arguments(tmp_path, trl.DPOConfig), **given).train()
