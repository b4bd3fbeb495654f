"""Header prediction, for a stream whose whole vector goes as one parcel.

Such a stream usually has two frames or trains in its life: the values, and the PROGRESS that
completes it. The codec builds both in advance, and what arrives is only compared with them. It is
never judged here: whatever differs goes to a `Receiver` or a `Sender`, which are made at that point
and brought to the state that they would have had.
"""

from functools import cached_property

import numpy as np

from prism.exact.formats import DTYPES, Array
from prism.protocol.receiver import Window
from prism.wire.codes import ProgressStatus
from prism.wire.frames import progress_frame
from prism.wire.layout import KEY, PREFIX
from prism.wire.train import VALUES_OFFSET, Cargo, Parcel, Route, Train, values_per_frame

ANY_KEY = bytes(KEY.size)
_KEY_START, _KEY_END = PREFIX.size - KEY.size, PREFIX.size


def outline(parcel: Parcel) -> bytes:
    """A PROGRESS with no holes, or the first frame of values up to those, without the key."""
    head = parcel if isinstance(parcel, bytes) else parcel.head()
    return head[:_KEY_START] + head[_KEY_END:VALUES_OFFSET]


def is_brief(format: int, window: Window) -> bool:
    """Whether a vector of this format fits the first window."""
    if format not in DTYPES or not window.reliable or window.answers_every_frame:
        return False
    return window.length <= window.frames * values_per_frame(format, window.mtu, 0)


class Prediction:
    """One brief stream, under any key."""

    def __init__(self, route: Route, format: int, window: Window) -> None:
        self._route, self._dtype, self._window = route, DTYPES[format], window
        self._size = window.length * self._dtype.itemsize
        self._shape = values_per_frame(format, window.mtu, 0), True, format
        blank = np.ndarray(self._size, np.uint8, b"\0", strides=(0,))  # only its length counts
        cargo = Cargo(0, window.length, *self._shape, blank)
        self.frames, self._padding = cargo.frames, bytes(-self._size % 4)
        self._head = Train(route, 0, cargo).head()
        self.values_outline = outline(self._head)

    @cached_property
    def _answer(self) -> bytes:
        window, status = self._window, ProgressStatus.ACCEPTED
        credit = window.credit(window.frames)
        return progress_frame(self._route, self.frames - 1, window.length, credit, status, True)

    def parcel(self, key: bytes, values: Array) -> Parcel:
        """What carries the whole vector."""
        if self.frames == 1:
            head = self._head
            parts = head[:_KEY_START], key, head[_KEY_END:], values.tobytes(), self._padding
            return b"".join(parts)
        route = Route(*self._route[:3], key, *self._route[4:])
        return Train(route, 0, Cargo(0, self._window.length, *self._shape, values.view(np.uint8)))

    def answer(self, key: bytes) -> bytes:
        return self._answer[:_KEY_START] + key + self._answer[_KEY_END:]

    def values(self, parcel: Parcel) -> Array | None:
        """The whole vector, if a parcel that has the right outline holds it."""
        length, padding = self._window.length, self._padding
        if isinstance(parcel, bytes):
            is_whole = self.frames == 1 and len(parcel) == VALUES_OFFSET + self._size + len(padding)
            if is_whole and parcel.endswith(padding):
                return np.frombuffer(parcel, self._dtype, length, VALUES_OFFSET)
            return None
        cargo = parcel.cargo
        is_whole = cargo.last and cargo.count == length and len(cargo.payload) == self._size
        return cargo.payload.view(self._dtype) if is_whole else None
