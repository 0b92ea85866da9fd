"""Matching the values that are filled in place: tensors, arrays and generators."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch

from tensoryard.checkpoint._generators import GENERATOR_BY_CLASS, RandomState, state_in
from tensoryard.checkpoint._layout import MAPPINGS, SUBCLASS, TENSORS, TORCH_GENERATORS
from tensoryard.checkpoint._shards import Shard, array_as_tensor, local_of, shard_of
from tensoryard.checkpoint._subclasses import difference, inner_tensors, is_subclass
from tensoryard.checkpoint.load._casts import scale_beside
from tensoryard.checkpoint.load._findings import SETTLED, Findings, Fit, Misfit, Saved
from tensoryard.checkpoint.load._reads import read_tensor, same_values
from tensoryard.checkpoint.load._rebuild import WholeState
from tensoryard.errors import SchemaError
from tensoryard.format import dtype_of


class TensorMatch:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._filled: dict[tuple[Any, ...], Saved] = {}  # By the memory that is filled.

    def tensor(self, saved: Saved, target: Any, fit: Fit) -> Any:
        """`target`, a tensor or an array; or, in an object's state, a new one if it cannot be filled."""
        findings = self._findings
        tensor = target if isinstance(target, torch.Tensor) else array_as_tensor(target)
        shard = None
        try:
            shard = self._fitting_shard(saved, tensor, findings.options.cast and fit is not Fit.FREE)
            self._fill(saved, shard)
        except Misfit:
            if is_subclass(tensor):
                return self._subclass(saved, tensor)
            if fit is Fit.EXACT or type(tensor) is not torch.Tensor or saved.variant.kind == SUBCLASS:
                raise
            if shard is None and fit is Fit.TENSORS and tensor.numel() and findings.options.strict:
                raise  # Of another shape or dtype, and not just a placeholder.
            return findings.leaf(saved.number, saved.variant)
        return target

    def _subclass(self, saved: Saved, tensor: torch.Tensor) -> torch.Tensor:
        """A dict of its inner tensors fits too, since a load without `into` gives that."""
        findings, inner = self._findings, inner_tensors(tensor)
        children, name = findings.layout.children(saved.number), type(local_of(tensor)).__name__
        if saved.variant.kind not in (SUBCLASS, *MAPPINGS):
            raise findings.misfit(saved, f"the class {name}; load it before you quantize the model")
        if saved.variant.kind == SUBCLASS and (cause := difference(saved.variant.detail, tensor)):
            raise Misfit(cause)
        if children.keys() != inner.keys():
            raise Misfit(f"it was saved as {[*children]}, but the class {name} holds {[*inner]}")
        for key, part in inner.items():
            if child := findings.choose(children[key]):
                if is_subclass(part):
                    self._subclass(child, part)
                else:
                    self._fill(child, self._fitting_shard(child, part, may_cast=False))
        return tensor

    def _fitting_shard(self, saved: Saved, tensor: torch.Tensor, may_cast: bool) -> Shard:
        try:
            shard = shard_of(tensor)
        except SchemaError as error:
            raise Misfit(error) from None
        remedy = ""
        if saved.variant.kind in TENSORS or saved.variant.kind in TORCH_GENERATORS:
            dtype, shape = self._findings.layout.tensors[saved.variant.detail]
            if shape == shard.shape and dtype is shard.dtype:
                return shard
            if shape == shard.shape and dtype.in_torch.is_floating_point and tensor.is_floating_point():
                if scale := scale_beside(self._findings.index, saved.variant.detail):
                    remedy = f"; it is quantized, with the scale {scale!r}, so dequantize it first"
                elif may_cast:
                    return shard
                else:
                    remedy = "; pass cast=True to convert it"
        raise self._findings.misfit(saved, f"{shard.dtype.name} {shard.shape}{remedy}")

    def _fill(self, saved: Saved, shard: Shard) -> None:
        if not shard.regions:
            return
        if shard.is_expanded():
            raise Misfit("it is expanded, so its elements share memory; clone it")
        findings, stored = self._findings, saved.variant.detail
        first = self._filled.setdefault(shard.identity(), saved)
        if first.number == saved.number:
            findings.reads.add(stored, shard)
        elif not same_values(findings.index, first.variant.detail, stored, shard):
            raise Misfit(
                f"it is tied to {findings.name(first.number)}, but their saved values differ; give it a "
                "tensor of its own, before you shard the model or make its optimizer"
            )

    def is_filled(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor gets values under another name. A rank that holds none of it cannot tell."""
        if is_subclass(tensor):
            return all(map(self.is_filled, inner_tensors(tensor).values()))
        try:
            shard = shard_of(tensor)
        except SchemaError:
            return False
        return shard.identity() in self._filled if shard.regions else 0 not in shard.shape

    def generator(self, saved: Saved, target: Any) -> Any:
        findings, kind = self._findings, saved.variant.kind
        if isinstance(target, RandomState) and kind == "generator":  # From a job that saved only torch's.
            self.generator(saved, torch.default_generator)
        elif isinstance(target, RandomState) and kind in ("random state", *MAPPINGS):
            self._random_state(saved, target)
        elif isinstance(target, torch.Generator):
            # A load without `into` gives a GPU's as a tensor, which may have been saved again.
            wanted_type = dtype_of(torch.uint8), target.get_state().shape
            has_state = kind in TORCH_GENERATORS or kind == "tensor"
            if not has_state or findings.layout.tensors[saved.variant.detail] != wanted_type:
                raise findings.misfit(saved, f"a {target.device.type} generator")
            state = read_tensor(findings.index, saved.variant.detail)
            findings.after_reads.append(partial(target.set_state, state))
        else:
            wanted = GENERATOR_BY_CLASS[type(target)]
            if kind != wanted.kind:
                raise findings.misfit(saved, f"a {wanted.kind}")
            state = state_in(read_tensor(findings.index, saved.variant.detail).numpy().data)
            try:
                wanted.set_state(copy.deepcopy(target), state)
            except ValueError as error:  # Another bit generator's.
                raise Misfit(error) from None
            findings.after_reads.append(partial(wanted.set_state, target, state))
        return target

    def _random_state(self, saved: Saved, target: RandomState) -> None:
        """It may be the dict that a load without `into` gave, and that was saved again."""
        findings, whole = self._findings, WholeState(self._findings.index)
        if saved.variant.kind in MAPPINGS:
            if not findings.layout.children(saved.number).keys() >= {"python", "numpy", "torch"}:
                raise findings.misfit(saved, "a random state")
            findings.usage[saved.number] = SETTLED
            state = whole.value(saved.number)
            whole.reads.run()
        else:
            state = whole.leaf(saved.number, saved.variant)
        # One process cannot have meant all ranks to draw alike. Several that did drew alike on purpose.
        if not (findings.layout.world_size == 1 and findings.choice.is_new_rank()):
            findings.after_reads.append(partial(target.load_state_dict, state))
