"""A loader's position as JSON values. States are stored, so a change here needs a new version."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensoryard.errors import MismatchError
from tensoryard.loader._arguments import integer
from tensoryard.loader.orders import Epoch, Grouped, Order, Segment, Stint

STATE_VERSION = 1


def state_of(identity: Mapping[str, Any], order: Order, epoch: Epoch) -> dict[str, Any]:
    segments = [list(segment) for segment in epoch.segments if segment.steps]
    position = {"epoch": epoch.number, "segments": segments}
    return {"version": STATE_VERSION, **identity, **position, **order.state(epoch)}


def is_mixture(state: Mapping[str, Any]) -> bool:
    return "mixture" in state


def samples_taken(state: Mapping[str, Any]) -> int:
    """Of the epoch that is under way, over all ranks. Between epochs it is 0."""
    segments = (Segment(*entry) if len(entry) == 2 else Stint(*entry) for entry in state["segments"])
    return sum(segment.samples for segment in segments)


def resumed(state: Mapping[str, Any], identity: Mapping[str, Any], order: Order) -> tuple[Order, Epoch]:
    try:
        if state["version"] != STATE_VERSION:
            raise MismatchError(
                f"the state has version {state['version']}, and this release knows {STATE_VERSION}; "
                "upgrade tensoryard"
            )
        if "epoch" in state and is_mixture(state) != is_mixture(identity):
            raise MismatchError(
                "of the state and the loader, one is of a single table and the other of a ty.mix; a job that "
                "may gain sources must start with a ty.mix of one"
            )
        for key, ours in identity.items():
            if state[key] != ours:
                raise MismatchError(
                    f"the state has {key}={state[key]!r} and the loader has {key}={ours!r}; "
                    f"make the loader with the same {key} to resume"
                )
        segments = [_segment(entry, order) for entry in state["segments"]]
        order, epoch = order.resumed(state, Epoch(integer("epoch", state["epoch"], least=0), tuple(segments)))
    except (LookupError, TypeError) as error:
        raise MismatchError(f"this is not the state of such a loader ({error!r})") from None
    if epoch.segments and epoch.taken >= order.size:
        raise MismatchError(f"the state has taken {epoch.taken} of only {order.size} samples")
    return order, epoch


def _segment(entry: Sequence[Any], order: Order) -> Segment | Stint:
    if not isinstance(order, Grouped):
        return Segment(*(integer("segment", n, least=1) for n in entry))
    samples, steps, world_size, batch_size, budget, drop_last = Stint(*entry)
    counts = [integer("segment", n, least=1) for n in (samples, steps, world_size)]
    return Stint(counts[0], counts[1], counts[2], integer("segment", batch_size, least=0), budget, drop_last)
