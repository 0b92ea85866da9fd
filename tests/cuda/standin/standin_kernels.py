"""Operators for the stand-in: each waits for its stream, and then runs on the CPU over the same bytes.

Plain copies stay torch's own, so they go through the stand-in's streams and lag. Torch calls `install` as
it is imported, in child processes too, since `run` names it as a back end's entry point.
"""

import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

# These launch no kernel.
UNTOUCHED = {
    *("empty", "empty_strided", "resize_", "_resize_output_", "set_", "is_set_to", "_efficientzerotensor"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "is_pinned", "_local_scalar_dense"),
}
_libraries = []  # Dropping one would unregister its operators.


def is_cuda(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def on_cpu(tensor):
    """A CPU tensor over the same bytes."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def cpu_twin(generator):
    """A CPU generator whose draws follow from a CUDA one's seed and offset, which moves on as on a GPU."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)) % 2**63)


def run_on_cpu(operator, *args, **kwargs):
    devices = [value.device for value in tree_leaves((args, kwargs)) if is_cuda(value)]
    device = devices[0] if devices else kwargs["device"]
    stream = torch.cuda.current_stream(device)
    torch.cuda._sleep(0)  # A real launch, which raises an error that an earlier call left behind.
    stream.synchronize()
    originals = {}

    def to_cpu(value):
        if is_cuda(value):
            # An empty one may be an `out=` that the operator will resize.
            alias = on_cpu(value) if value.numel() else torch.empty_like(value, device="cpu")
            originals[id(alias)] = value
            return alias
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def to_cuda(value):
        if not isinstance(value, torch.Tensor):
            return value
        result = originals.get(id(value))
        if result is None:
            result = torch.empty_like(value, device=device)
        elif result.shape == value.shape:
            return result
        else:
            result.resize_(value.shape)
        on_cpu(result).copy_(value)
        return result

    cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with torch.no_grad(), torch.random.fork_rng(devices=[], enabled=is_random):
        if is_random:
            generator = kwargs.get("generator") or torch.cuda.default_generators[stream.device_index]
            torch.set_rng_state(cpu_twin(generator).get_state())
        return tree_map(to_cuda, operator(*cpu_args, **cpu_kwargs))


def is_one_memcpy(target, source):
    def layout(tensor):
        return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()

    return layout(target) == layout(source) and target.is_contiguous() and source.is_contiguous()


def copy(torch_copy, keys, target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda and not is_one_memcpy(target, source):
        torch.cuda.current_stream(target.device).synchronize()
        on_cpu(target).copy_(on_cpu(source))
        return target
    return torch_copy.call_boxed(keys, target, source, non_blocking)


def operators_to_replace():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in UNTOUCHED or not has_kernel(qualified, "CUDA"):
            continue
        if has_kernel(qualified, "CPU") or name.startswith("_foreach"):
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def install():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    torch_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns that kernels are overridden.
        for operator in operators_to_replace():
            library.impl(operator, partial(run_on_cpu, operator), "CUDA")
        library.impl("copy_", partial(copy, torch_copy), "CUDA", with_keyset=True)
