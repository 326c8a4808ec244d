"""One attention function, which takes a description of who sees whom and picks the kernel that can serve it.

T = tokens, A = heads, D = head width, R = rows, Q = queries in a row, K = keys in a row.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from training.layers.visibility import Visibility

# Puts earlier keys and values before a row's own, all [R, K, A, D].
Extend = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def choose_kernel(device: torch.device, dtype: torch.dtype, head_width: int, dropout: float) -> str:
    flash = device.type == "cuda" and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 128
    return "varlen_flash" if flash and not dropout and torch.cuda.get_device_capability(device)[0] >= 8 else "sdpa"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    reach: int | None,
    dropout: float,
    extend: Extend | None = None,
) -> Tensor:
    """All tensors are [T, A, D]. With `reach`, a token sees only that many tokens to each side."""
    kernel = choose_kernel(query.device, query.dtype, query.shape[-1], dropout)
    if kernel == "varlen_flash" and visibility.is_plain and extend is None:
        return attend_varlen(query, key, value, visibility, reach)
    query, key, value = map(visibility.grid.pad, (query, key, value))
    if extend:
        key, value = extend(key, value)
    mask = visibility.mask(reach, query.dtype)
    return visibility.grid.unpad(attend_rows(query, key, value, mask, dropout, visibility.causal and mask is None))


def attend_rows(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool = False
) -> Tensor:
    """`query` and the result are [R, Q, A, D], `key` and `value` [R, K, A, D]; `bias` broadcasts to [R, A, Q, K]."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, dropout, is_causal=causal).transpose(1, 2)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, reach: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # Takes seconds, as it brings in the compiler.

    offsets, longest = visibility.batch.sequence_offsets, visibility.batch.longest_row
    side = -1 if reach is None else reach
    window = side, 0 if visibility.causal else side
    mixed = varlen_attn(query, key, value, offsets, offsets, longest, longest, window_size=window)
    assert isinstance(mixed, Tensor)
    return mixed
