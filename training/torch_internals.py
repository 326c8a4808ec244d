"""The only module that uses torch's private names, and so the one to check when torch is upgraded.

Importing it loads nothing that `import torch` does not: the compiler is loaded by the functions that need it.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves


def import_dynamo() -> None:
    """Imports the compiler's front end now. An optimizer would otherwise do so when it is first built."""
    importlib.import_module("torch._dynamo")


def recompile_limit(variants: int) -> AbstractContextManager[object]:
    """Returns a context in which one function may be compiled so many times. torch's default is too low."""
    return torch._dynamo.config.patch(recompile_limit=variants)


def compile_errors() -> tuple[type[Exception], ...]:
    """Returns the exceptions by which `torch.compile` gives up, which have no public base but `Exception`."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def mark_rows_dynamic(values: Tensor, typical_rows: int) -> None:
    """Has the compiler make code for any size of the first dimension, tuned for `typical_rows`.

    The public `dynamic=True` would let every dimension vary, and tune for the first size that it meets.
    """
    torch._dynamo.mark_dynamic(values, 0, hint_override=typical_rows)


def checking_weight_alignment() -> AbstractContextManager[object]:
    """Returns a context in which code for a GPU copies a weight that is not 16-byte aligned, like any other input.

    Inductor takes a weight to lie where the one that it compiled for did. But the code serves every block and every
    later start, and ZeRO packs the weights end to end.
    """
    from torch._inductor import compile_fx  # Takes seconds.

    choose = compile_fx.get_input_idxs_to_check
    return mock.patch.object(
        compile_fx, "get_input_idxs_to_check", lambda inputs, static_input_idxs: choose(inputs, ())
    )


def is_view(values: Tensor) -> bool:
    """Returns whether a tensor is a view of another. Compiled code is tied to that, and nothing public tells."""
    return values._base is not None


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiplies all the tensors by `factor`. A loop would launch a GPU kernel for each."""
    torch._foreach_mul_(tensors, factor)


def cpu_has_avx512_bf16() -> bool:
    """Returns whether the CPU has AVX-512's bf16 instructions. `get_cpu_capability` does not tell them apart."""
    return torch.cpu._is_avx512_bf16_supported()


def count_collectives() -> int:
    """Returns how many collectives this process has entered, over all its groups, DeepSpeed's too.

    The process that the others wait for has entered fewest. No public call lists the groups or reads their counters.
    """
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def private_flop_formulas(attention: Callable[..., int], lstm: Callable[..., int]) -> dict[Any, Callable[..., int]]:
    """Returns FLOP formulas for the private operators that SDPA on a CPU and cuDNN's LSTM dispatch to.

    `FlopCounterMode` has none for them. `attention` takes the shapes of the query, key and value, and `lstm` those of
    the inputs and of the two weights.
    """
    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: 2 * attention(*rest),
        aten._cudnn_rnn: lambda inputs, weights, *_, **__: lstm(inputs, *weights[:2]),
    }


class DispatchMode(TorchDispatchMode):
    """The base of a context that sees every operator that runs, also in the backward pass. No public mode does."""


class UncompiledDispatchMode(TorchDispatchMode):
    """The same, for code that is never compiled. torch would import the compiler to hide the mode from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_in_dispatch_mode() -> bool:
    """Returns whether a dispatch mode sees the operators that run now. Nothing public tells."""
    return _get_current_dispatch_mode() is not None


def fake_tensor_mode() -> AbstractContextManager[object]:
    """Returns a reusable context whose new tensors have a shape and no values.

    Unlike those on the meta device, they mix with real tensors and dispatch to a real device's operators.
    """
    return FakeTensorMode(allow_non_fake_inputs=True)


def reads_fake_scalar(operator: Any, arguments: Any) -> bool:
    """Returns whether an operator's call is `.item()` of a fake tensor, which has no value to give."""
    return operator is torch.ops.aten._local_scalar_dense.default and isinstance(arguments[0], FakeTensor)


def mutates_input(operator: Any) -> bool:
    """Returns whether an operator writes to one of its arguments, which only its schema tells."""
    return operator._schema.is_mutable


def tensors_in(values: Any) -> list[Tensor]:
    """Returns the tensors in nested containers, such as an operator's arguments, as torch itself finds them."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
