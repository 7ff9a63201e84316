"""Run a forward and a backward pass on tensors that have shapes but no data, and count the bytes they would take.

This takes private parts of torch, so only `DryRun` imports it, and goes on without it if that fails.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from ner_trainer.engine.memory_estimate import Hardware
from ner_trainer.launch import BY_DEEPSPEED
from ner_trainer.runtime.devices import DTYPES, autocast
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import checkpoint_activations, checkpoints_activations

CPU = torch.device("cpu")
# Of what CUDA's autocast runs in float32 and a CPU's does not, those that transformers use.
IN_FLOAT32 = frozenset(
    {"layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "pow", "exp", "log", "rsqrt", "sum", "cumsum"}
)
# To sum a tall matrix over its rows, as for a bias's gradient, CUDA stages partial sums. They take this much for each
# element, up to about 1 MiB for each multiprocessor: here, of an H100.
SUM_SCRATCH_PER_ELEMENT, MAX_SUM_SCRATCH, MIN_ROWS_STAGED = 8, 132 * 2**20, 1024


def peak_bytes(model: PreTrainedModel, work: Callable[..., Tensor], inputs: Inputs, hardware: Hardware) -> int:
    """Run `work` forward and backward on fake tensors, and return the most bytes that were live at once."""
    on_gpu, precision = hardware.device_type == "cuda", hardware.precision
    autocasts = hardware.sharding not in BY_DEEPSPEED  # whose weights are themselves in the precision
    if on_gpu and checkpoints_activations(model):  # a mode is off during backward, when those layers run again
        checkpoint_activations(model, use_reentrant=False, context_fn=lambda: (nullcontext(), _AsOnCuda()))
    # Autograd counts devices once. Fake mode would give it a phantom GPU, whose thread forbids backward after a fork.
    torch.zeros((), device=CPU, requires_grad=True).backward()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        # Autocast would pass the meta device by.
        fixed = give_fake_tensors(model, CPU, None if autocasts else DTYPES[precision])
        inputs = {name: mode.from_tensor(tensor) for name, tensor in inputs.items()}
        with LiveBytes(fixed, on_gpu=on_gpu) as live, _AsOnCuda() if on_gpu else nullcontext():
            with autocast(CPU, precision if autocasts else "no"):
                loss = work(model, inputs).sum()
            loss.backward()
    return int(live.peak)


def give_fake_tensors(model: torch.nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Replace a model's parameters and buffers by empty tensors, with gradients as in training. Return them all."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if old not in made:  # tied weights stay tied
                kind = dtype if dtype and old.is_floating_point() else old.dtype
                made[old] = torch.empty(old.shape, dtype=kind, device=device)
                if isinstance(old, torch.nn.Parameter):
                    made[old] = torch.nn.Parameter(made[old], old.requires_grad)
                    made[old].grad = torch.empty_like(made[old]) if old.requires_grad else None
            setattr(module, name, made[old])
    return [tensor for new in made.values() for tensor in (new, new.grad) if tensor is not None]


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that operations create, for as long as they live, and keeps the peak."""

    def __init__(self, uncounted: Iterable[Tensor], *, on_gpu: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in uncounted)
        self.live = self.peak = 0
        self.on_gpu = on_gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.known:
                self.known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        if self.on_gpu and func is torch.ops.aten.sum.dim_IntList and _sums_many_rows(args[0], result):
            self.peak = max(self.peak, self.live + min(SUM_SCRATCH_PER_ELEMENT * args[0].numel(), MAX_SUM_SCRATCH))
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _sums_many_rows(summed: Tensor, result: Tensor) -> bool:
    return result.shape[-1:] == summed.shape[-1:] and summed.numel() >= MIN_ROWS_STAGED * result.numel()


class _AsOnCuda(TorchFunctionMode):
    """Keep what a GPU keeps. Fake CUDA tensors would, but their backward pass needs a GPU, and `plan` must not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").removeprefix("__").removesuffix("__"), kwargs or {}
        if name == "scaled_dot_product_attention":
            return _cuda_attention(*args, **kwargs)
        if name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is of bytes
        if name in IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, args)
        return func(*args, **kwargs)


def _cuda_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0, **_: Any
) -> Tensor:
    """Run attention as CUDA would: its memory-efficient kernel stores no matrix, even with dropout or a learnt bias."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if (sharing := query.shape[1] // key.shape[1]) > 1:  # grouped queries
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    mask = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:-1], key.shape[-2])
    if mask is None or mask.stride(-1) == 1:
        output: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]
        return output
    # It takes no other mask, such as T5's in older transformers. Plain attention then runs, in float32.
    with autocast(CPU, "no"):
        weights = (query.float() @ key.float().mT).add_(mask).softmax(-1)
        weights = torch.native_dropout(weights, dropout_p, True)[0] if dropout_p else weights
        return (weights @ value.float()).to(dtype)
