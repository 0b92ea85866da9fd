"""The steps of torchvision and timm that mix the samples of a batch."""

from __future__ import annotations

from typing import Any

from tensoryard import transforms as T
from tensoryard.conversion._names import flat, is_foreign, known_name, name_of

_MIXERS = {"MixUp": T.MixUp, "CutMix": T.CutMix}


def mixes(step: Any) -> bool:
    if known_name(step) in ("RandomApply", "RandomChoice"):
        return any(map(mixes, flat(step.transforms)))
    return known_name(step) in (*_MIXERS, "timm.Mixup", "timm.FastCollateMixup")


def converted_for_batches(steps: Any) -> Any:
    """A loader's `batch_transforms`, with our steps in place of other libraries'."""
    if isinstance(steps, list | tuple):
        return [converted_for_batches(step) for step in steps]
    if not is_foreign(steps):
        return steps
    name = known_name(steps)
    if name in _MIXERS:
        return _MIXERS[name](alpha=steps.alpha, num_classes=steps.num_classes)
    if name in ("timm.Mixup", "timm.FastCollateMixup"):
        return _timm_mixup(steps)
    if name == "RandomApply":
        return T.RandomApply(converted_for_batches(list(steps.transforms)), steps.p)
    if name == "RandomChoice":
        return T.RandomChoice(converted_for_batches(list(steps.transforms)), steps.p)
    if name == "Compose":
        return converted_for_batches(list(flat(steps)))
    raise TypeError(
        f"of other libraries' steps, batch_transforms takes only those that mix; put {name_of(steps)} "
        "in transforms, or call it in a function of (batch, rng)"
    )


def _timm_mixup(step: Any) -> T.Transform:
    unusual = {
        "cutmix_minmax": step.cutmix_minmax is not None,
        "correct_lam": not step.correct_lam,
        "multi_label": getattr(step, "multi_label", False),
    }
    for argument in filter(unusual.get, unusual):
        raise ValueError(f"timm's Mixup has no native equal with {argument}=; call it in the training loop")
    alphas = {T.MixUp: step.mixup_alpha, T.CutMix: step.cutmix_alpha}
    shares = {T.MixUp: 1 - step.switch_prob, T.CutMix: step.switch_prob}
    kinds = [kind for kind in alphas if alphas[kind] > 0]
    if not kinds:
        raise ValueError("timm's Mixup needs mixup_alpha or cutmix_alpha above 0")
    labels = {"num_classes": step.num_classes, "smoothing": step.label_smoothing}
    choices = [kind(alpha=alphas[kind], **labels) for kind in kinds]
    choice = T.RandomChoice(choices, list(shares.values()) if len(kinds) == 2 else None)
    return T.RandomApply([choice], step.mix_prob if step.mixup_enabled else 0)
