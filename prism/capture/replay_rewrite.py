"""The addresses, ports and keys that replayed frames get in place of the recorded ones."""

from contextlib import suppress

from prism.capture.names import KEY_PLACE, KeyPattern
from prism.capture.operations import context_in
from prism.errors import FrameError
from prism.wire.codes import Command, Opcode
from prism.wire.context import Context
from prism.wire.frames import LARGEST_MTU, read_control, read_prefix
from prism.wire.layout import CONTROL, KEY, PREFIX
from prism.wire.train import Route

_MOST_KEYS = 1 << 16


class Rewriter:
    def __init__(self, pattern: KeyPattern, job_offset: int, keeps_ports: bool) -> None:
        self.macs: dict[bytes, bytes] = {}
        self._job_offset = job_offset
        self._pattern, self._keeps_ports = pattern, keeps_ports
        self._keys: dict[bytes, bytes] = {}
        # Both by job, group and operation: the latest generations of live keys, and for recorded
        # keys the job that they have moved up to.
        self._latest: dict[tuple[int, int, int], tuple[int, int]] = {}
        self._moved: dict[tuple[int, int, int], int] = {}

    def mac(self, recorded: bytes) -> bytes:
        return self.macs.get(recorded, recorded)

    def new_key(self, recorded: bytes) -> bytes:
        """A key that this replay has not made stale. If need be, the job ID goes up."""
        job, group, group_generation, operation, generation = KEY.unpack(self._patterned(recorded))
        family = job, group, operation
        job = self._moved.get(family, job)
        while self._latest.get((job, group, operation), (-1, -1)) >= (group_generation, generation):
            job = self._moved[family] = (job + 1) % 2**64
        self._latest[job, group, operation] = group_generation, generation
        if len(self._keys) >= _MOST_KEYS:
            self._keys.clear()
        key = self._keys[recorded] = KEY.pack(job, group, group_generation, operation, generation)
        return key

    def start_next_loop(self) -> None:
        """Moves past all the job IDs so far, which can then be forgotten."""
        jobs = [job for job, _, _ in self._latest] or [0]
        self._job_offset += max(jobs) - min(jobs) + 1
        self._latest, self._moved = {}, {}

    def _patterned(self, key: bytes) -> bytes:
        pairs = zip(self._pattern, KEY.unpack(key), strict=True)
        job, *rest = (old if new is None else new for new, old in pairs)
        return KEY.pack((job + self._job_offset) % 2**64, *rest)

    def route(self, route: Route, key: bytes) -> Route:
        destination, source = map(self.mac, route[:2])
        return route._replace(destination_mac=destination, source_mac=source, key=key)

    def port(self, recorded: int) -> int:
        """On a link with one way in, every binding shares port 0."""
        return recorded if self._keeps_ports else 0

    def frame(self, frame: bytes) -> bytes:
        """Any frame, valid or not."""
        key = frame[KEY_PLACE]
        if len(key) == KEY.size:
            key = self._keys.get(key) or self._patterned(key)
        rest = frame[PREFIX.size :]
        with suppress(FrameError):
            if read_prefix(frame)[0] == Opcode.CONTROL:
                header, body = read_control(frame, LARGEST_MTU)
                if header.control_command == Command.STAGE:
                    context = self._context(context_in(body))
                    rest = frame[PREFIX.size : CONTROL.size] + context.encode()
        macs = self.mac(frame[:6]) + self.mac(frame[6:12])
        return macs + frame[12 : KEY_PLACE.start] + key + rest

    def _context(self, context: Context) -> Context:
        record = context.record
        record = record._replace(
            manager_mac=self.mac(record.manager_mac), manager_port=self.port(record.manager_port)
        )
        bindings = tuple(
            each._replace(peer_mac=self.mac(each.peer_mac), local_port=self.port(each.local_port))
            for each in context.bindings
        )
        has_parent = context.parent is not None
        return Context(record, bindings[0] if has_parent else None, bindings[has_parent:])
