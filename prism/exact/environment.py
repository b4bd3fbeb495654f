"""The processor's floating-point environment, through the C library's <fenv.h>.

Two things need it. Other libraries may leave subnormals flushed or another rounding mode set, so
we work under the default environment. And upward rounding with the inexact flag gives a proof,
almost for free, that a float64 sum is exact or lies between two bounds.
"""

import ctypes
import platform
import sys
from types import TracebackType

import numpy as np

# PyDLL keeps the GIL: these calls take nanoseconds.
_libm = ctypes.PyDLL(None)
_DEFAULT = (
    ctypes.byref(ctypes.c_char.in_dll(_libm, "_FE_DFL_ENV"))
    if sys.platform == "darwin"
    else ctypes.c_void_p(-1)
)
_Saved = ctypes.c_char * 64  # larger than any platform's fenv_t
_TO_NEAREST = 0
_UPWARD, _INEXACT = {
    "x86_64": (0x800, 0x20),
    "aarch64": (0x400000, 0x10),
    "arm64": (0x400000, 0x10),
}.get(platform.machine(), (_TO_NEAREST, 0))


class DefaultEnvironment:
    """A block with IEEE defaults and no NumPy warnings: infinities and NaNs are values here."""

    def __enter__(self) -> None:
        self._quiet = np.errstate(all="ignore")
        self._quiet.__enter__()
        self._saved = _Saved()
        _libm.fegetenv(self._saved)
        _libm.fesetenv(_DEFAULT)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _libm.fesetenv(self._saved)
        self._quiet.__exit__(kind, error, traceback)


def start_rounding_up() -> None:
    _libm.fesetround(_UPWARD)
    _libm.feclearexcept(_INEXACT)


def stop_rounding_up() -> bool:
    """Goes back to rounding to nearest, and tells whether anything was rounded meanwhile."""
    _libm.fesetround(_TO_NEAREST)
    return bool(_libm.fetestexcept(_INEXACT))


def _numpy_obeys() -> bool:
    """NumPy must round upward, raise the flag only then, and leave it raised in later calls."""
    ones, tiny = np.ones(67), np.full(67, 2.0**-80)
    with DefaultEnvironment():
        start_rounding_up()
        np.add(ones, ones)
        false_alarm = stop_rounding_up()
        start_rounding_up()
        above = np.add(ones, tiny)
        np.subtract(ones, ones.astype(np.float32).astype(np.float64))
        return stop_rounding_up() and not false_alarm and bool((above > 1).all())


# Where this is false, every sum goes through the integer limbs: slower, and the same bits.
CAN_ROUND_UP = _numpy_obeys()
