"""Tensors as NumPy arrays in host memory, with no copy where they are there already."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prism.exact import Array, Format
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import DTYPES
from prism.exact.rounding import CANONICAL_NAN, bits_of

EXACT_TYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_BF16 = DTYPES[Format.BF16]


def is_plain(tensor: Tensor) -> bool:
    """Whether `array_of` can share its memory."""
    return (
        tensor.is_cpu
        and not tensor.is_neg()
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
    )


def array_of(tensor: Tensor) -> Array:
    """A flat view of a plain tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    is_bf16 = tensor.dtype is torch.bfloat16
    array: Array = tensor.view(torch.int16).numpy().view(_BF16) if is_bf16 else tensor.numpy()
    return array.ravel()


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy in host memory of tensors of one type, one after another."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
    for piece, tensor in zip(flat.split(sizes), tensors, strict=True):
        piece.view(tensor.shape).copy_(tensor.detach())
    return flat


def write(tensor: Tensor, values: Tensor) -> None:
    """Fills any tensor, such as a parameter or one made for inference, from any thread."""
    with torch.inference_mode():
        tensor.copy_(values.view(tensor.shape))


def divide(tensor: Tensor, divisor: float) -> None:
    """One IEEE division of each element of a plain tensor, in place."""
    with DefaultEnvironment(), torch.inference_mode():
        tensor.div_(divisor)
    if tensor.dtype is torch.bfloat16:
        # Torch's vector code writes this NaN, and its scalar code the canonical one.
        bits = bits_of(array_of(tensor))
        if bits.max(initial=0) == 0xFFFF:
            bits[bits == 0xFFFF] = CANONICAL_NAN[_BF16]
