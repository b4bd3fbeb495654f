"""Ranks' inputs and their sums as `.npy` and `.safetensors` files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.numpy import save as serialize

from prism.errors import InputError, NotRepresentableError
from prism.exact import Array, Format
from prism.exact.formats import DTYPES, format_of, type_name
from prism.exact.rounding import nearest

_NPY, _SAFETENSORS = ".npy", ".safetensors"
_ONLY_TENSOR = "sum"  # the name of the one array in a .npy file
_SAFETENSORS_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _File:
    """Reads the header at once, and values when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.kind = path, _kind(path)
        self.layouts: dict[str, _Layout] = {}
        try:
            path.open("rb").close()
            self._read_npy_header() if self.kind == _NPY else self._read_safetensors_header()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def subject(self, name: str) -> str:
        return str(self.path) if self.kind == _NPY else f"tensor {name!r} of {self.path}"

    def tensor(self, name: str) -> Array:
        return self._array if self.kind == _NPY else self._tensors.get_tensor(name)

    def _read_npy_header(self) -> None:
        try:
            self._array: Array = np.asarray(np.lib.format.open_memmap(self.path, mode="r"))
        except OSError:
            raise
        except Exception as error:  # a damaged header fails in Python's own parsers too
            if "Python objects" in str(error):
                cause = "holds pickled objects, which are never loaded; save a numeric array"
            elif "mmap length" in str(error) or "EOF" in str(error):
                cause = "is cut short: it ends before its data does"
            else:
                cause = "is not a .npy array (a pickle or an archive?); write it with numpy.save"
            raise InputError(f"{self.path} {cause}") from None
        self.layouts[_ONLY_TENSOR] = _Layout(self._array.shape, self._array.dtype)

    def _read_safetensors_header(self) -> None:
        try:
            self._tensors = cast(Any, safe_open)(self.path, "numpy")
        except SafetensorError as error:
            raise InputError(f"{self.path} is cut short or not safetensors: {error}") from None
        for name in sorted(self._tensors.keys()):
            view = self._tensors.get_slice(name)
            if view.get_dtype() not in _SAFETENSORS_TYPES:
                raise InputError(
                    f"{self.subject(name)} is {view.get_dtype()}, which is unsupported"
                )
            dtype = np.dtype(_SAFETENSORS_TYPES[view.get_dtype()])
            self.layouts[name] = _Layout(tuple(view.get_shape()), dtype)
        if not self.layouts:
            raise InputError(f"{self.path} holds no tensors")


class Inputs:
    """One file a rank, all with the same tensors. Names, shapes and types are checked at once."""

    def __init__(self, paths: Sequence[Path], cast: Format | None = None) -> None:
        if cast is not None and cast not in DTYPES:
            raise InputError(
                f"--cast takes int8, float16, bfloat16 or float32, not {type_name(cast)}"
            )
        self._cast = cast
        self._files = [_File(path) for path in paths]
        # A .npy array has no name of its own, so it takes that of the others' only tensor.
        first = next((file for file in self._files if file.kind != _NPY), self._files[0])
        self.shapes = {name: layout.shape for name, layout in first.layouts.items()}
        self.formats: dict[str, set[Format]] = {name: set() for name in self.shapes}
        for file in self._files:
            if file.kind == _NPY and len(self.shapes) == 1:
                file.layouts = dict(zip(self.shapes, file.layouts.values(), strict=True))
            if odd := file.layouts.keys() ^ self.shapes.keys():
                has, lacks = (first, file) if min(odd) in self.shapes else (file, first)
                raise InputError(f"{has.path} has a tensor {min(odd)!r}, but {lacks.path} does not")
            for name, (shape, dtype) in file.layouts.items():
                if shape != self.shapes[name]:
                    raise InputError(
                        f"{file.subject(name)} has shape {shape}, "
                        f"but {first.subject(name)} has {self.shapes[name]}"
                    )
                self.formats[name].add(self._format(dtype, file.subject(name)))

    def arrays(self, name: str) -> list[Array]:
        return [self._converted(file.tensor(name), file.subject(name)) for file in self._files]

    def _format(self, dtype: np.dtype[Any], subject: str) -> Format:
        is_ours = any(dtype.type is native.type for native in DTYPES.values())
        if is_ours or (self._cast and dtype.kind in "biuf"):
            return self._cast or format_of(dtype)
        if dtype.kind in "biuf":
            cure = "add --cast float32 to round the inputs first"
        elif dtype.kind == "V" and dtype.itemsize == 2:
            cure = "numpy.save loses the bfloat16 type, so use a .safetensors file"
        else:
            cure = "save it as one of those"
        raise InputError(
            f"{subject} is {dtype.name}, but PRISM sums int8, float16, bfloat16 and float32; {cure}"
        )

    def _converted(self, array: Array, subject: str) -> Array:
        if self._cast is None or array.dtype == DTYPES[self._cast]:
            return array
        with np.errstate(all="ignore"):
            numbers = _odd_floats(array.reshape(-1))
            try:
                result = nearest(numbers, DTYPES[self._cast])
                misfits = np.isinf(result) & np.isfinite(numbers)
            except NotRepresentableError:
                misfits = numbers.astype(np.int8) != numbers
        if misfits.any():
            at = int(misfits.argmax())
            raise InputError(
                f"element {at} of {subject} is {numbers[at]:g}, "
                f"which {type_name(self._cast)} cannot hold"
            )
        return result.reshape(array.shape)


def _odd_floats(values: Array) -> Array:
    """Float64 values that round as the given ones would, though those may have more digits."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        odd = values >> 11 << 11 | (values & 0x7FF != 0).astype(values.dtype) << 11
        values = np.where(np.abs(values.astype(np.float64)) < 2**53, values, odd)
    return values.astype(np.float64)


def _kind(path: Path) -> str:
    if path.suffix.lower() not in (_NPY, _SAFETENSORS):
        raise InputError(f"{path} is not a {_NPY} or {_SAFETENSORS} file")
    return path.suffix.lower()


def check_output(path: Path, formats: Sequence[Format]) -> None:
    """Whether a file of this name can keep results of these formats."""
    if _kind(path) == _NPY and len(formats) > 1:
        raise InputError(f"{path} can hold one of the {len(formats)} tensors; write {_SAFETENSORS}")
    if _kind(path) == _NPY and Format.BF16 in formats:
        raise InputError(
            f"{path} would lose the bfloat16 type; write {_SAFETENSORS}, or add --dtype float32"
        )


def save(path: Path, name: Path, tensors: Mapping[str, Array]) -> None:
    """Writes to `path` the kind of file that its final `name` calls for."""
    if _kind(name) == _SAFETENSORS:
        path.write_bytes(serialize(dict(tensors)))
        return
    [array] = tensors.values()
    if array.dtype == DTYPES[Format.BF16]:  # AUTO's choice; float32 holds the same values
        array = array.astype(np.float32)
    with path.open("wb") as file:
        np.save(file, array)
