"""A switch: the table of contexts and the answers to CONTROL. The sums are in `reduction`.

A context is staged by STAGE, made active by COMMIT, and removed by RELEASE, ABORT or the end of its
lease. Every table here is bounded.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from prism.errors import FrameError
from prism.exact import Array
from prism.exact.formats import KULISCH_BITS
from prism.protocol.admission import Station, admit
from prism.protocol.backend import Backend
from prism.protocol.bindings import check_control
from prism.protocol.express import Express, Timetable
from prism.protocol.machine import NEVER, Hop, Machine
from prism.protocol.messages import Fault, Inquire, Message, Parent, Reign, Testify
from prism.protocol.reduction import Blueprint, Reduction, Shared
from prism.wire.codes import MTUS, Command, ControlStatus
from prism.wire.context import encode_pages, read_page
from prism.wire.frames import LARGEST_MTU, control_frame, read_control
from prism.wire.layout import KEY, ControlHeader
from prism.wire.packing import new_bytes
from prism.wire.train import Parcel

_MOST_TRANSACTIONS = 1024
_MOST_FAMILIES = 4096
_COMPLETE_TRANSACTION = 3
_COMPLETE_DELAY = 0.01  # nothing waits for COMPLETE, so several can share one wake-up
_OK, _BAD_STATE = ControlStatus.OK, ControlStatus.BAD_STATE

Family = tuple[int, int, int]
Generation = tuple[int, int]


@dataclass(slots=True)
class _Installed:
    blueprint: Blueprint
    timetable: Timetable | None
    family: Family
    manager: Hop
    expiry: float
    commit: bytes | None = None  # the COMMIT that made it active; a repeat renews the lease
    # Made when the first frame comes. An express gives way to a reduction, never the reverse.
    express: Express | None = None
    reduction: Reduction | None = None
    reported: bool = False


class Switch(Machine):
    def __init__(
        self, station: Station, backend: Backend, allocate: Callable[[int], Array] = new_bytes
    ) -> None:
        super().__init__()
        tuples = tuple(each for each in station.profile.tuples if each[1] in backend.accumulators)
        self.profile = replace(station.profile, tuples=tuples)
        self.station = replace(station, profile=self.profile)
        self.backend = backend
        self.messages: list[Message] = []  # for the manager, if there is a channel to it
        self.contexts: dict[bytes, _Installed] = {}
        self.reserved_intervals = self.reserved_bytes = 0
        self._shared = Shared(self.station, backend, allocate, self.outbox, self.drops)
        self.counts, self.round_trips = self._shared.counts, self._shared.round_trips
        self._families: dict[Family, bytes] = {}
        self._generations: OrderedDict[Family, Generation] = OrderedDict()
        self._transactions: OrderedDict[tuple[bytes, int, int], tuple[bytes, int]] = OrderedDict()
        self._busy: dict[bytes, Reduction] = {}
        self._expresses: dict[bytes, Express] = {}  # those that wait for something
        self._job: int | None = None
        self._former_jobs: list[int | None] = []  # of lost managers, whose frames may still come
        self._completed: list[bytes] = []
        self._completed_at = self._sweep_at = NEVER
        self._admit = lru_cache(256)(self._judge)

    def fix_step(self, lanes: int) -> None:
        """Overrides how much the back end takes at a time."""
        self._shared.lanes_per_step = lanes

    def handle(self, message: Message, now: float) -> None:
        if isinstance(message, Reign):
            self._job = message.job_id
            self._former_jobs = [job for job in self._former_jobs[-15:] if job != self._job]
        elif isinstance(message, Parent):
            self._shared.addresses[bytes.fromhex(message.mac)] = message.address
        elif isinstance(message, Inquire):
            installed = self.contexts.get(key := bytes.fromhex(message.key))
            streams = self._reduction(key, now).streams() if installed and installed.commit else ()
            self.messages.append(Testify(message.number, streams, 0))

    def disconnect(self) -> None:
        """The channel to the manager has closed, which voids every key that it issued."""
        self.messages.clear()
        self._former_jobs.append(self._job)
        for key in list(self.contexts):
            self._remove(key)

    def poll(self, now: float) -> None:
        deadline = NEVER
        for key, express in list(self._expresses.items()):
            if now >= express.deadline:
                self._reduction(key, now)
            elif express.deadline < deadline:
                deadline = express.deadline
        for key, reduction in list(self._busy.items()):
            if now >= reduction.deadline:
                reduction.poll(now)
            if reduction.deadline == NEVER:
                del self._busy[key]
                self._report(key, reduction, now)
            elif reduction.deadline < deadline:
                deadline = reduction.deadline
        if now >= self._completed_at:
            self._send_completes()
        if now >= self._sweep_at:
            self._expire(now)
        self.deadline = min(deadline, self._completed_at, self._sweep_at)

    def _report(self, key: bytes, reduction: Reduction, now: float) -> None:
        installed = self.contexts[key]
        if installed.reported or not (reduction.error or reduction.delivered):
            return
        installed.reported = True
        if error := reduction.error:
            self.messages.append(Fault(key.hex(), type(error).__name__, str(error)))
        elif not installed.blueprint.context.parent and not self.profile.hardware:
            self._complete(key, now)

    def _complete(self, key: bytes, now: float) -> None:
        self._completed.append(key)
        self._completed_at = min(self._completed_at, now + _COMPLETE_DELAY)

    def _send_completes(self) -> None:
        macs = self.station.manager_mac, self.station.mac
        for key in self._completed:
            if key in self.contexts:
                frame = control_frame(*macs, key, _COMPLETE_TRANSACTION, Command.COMPLETE)
                self.outbox.append((frame, self.contexts[key].manager))
        self._completed, self._completed_at = [], NEVER

    def _expire(self, now: float) -> None:
        expired = {key for key, installed in self.contexts.items() if now >= installed.expiry}
        for key in expired:
            self._remove(key)
            self.counts["expired"] += 1
        # A replayed OK would hide the loss from a manager that is merely late.
        for transaction in [each for each in self._transactions if each[0] in expired]:
            del self._transactions[transaction]
        self._sweep_at = now + self.profile.lease / 4 if self.contexts else NEVER

    def _kulisch_bits(self, key: bytes) -> int | None:
        installed = self.contexts.get(key)
        bits = installed.blueprint.window.kulisch_bits if installed else 0
        return bits if bits in KULISCH_BITS else None

    def _active(self, key: bytes) -> _Installed:
        installed = self.contexts.get(key)
        if installed is None or installed.commit is None:
            raise FrameError("V21", "the key names no committed context")
        return installed

    def _reduction(self, key: bytes, now: float) -> Reduction:
        """The reduction of an active context, which the next poll will look at."""
        installed = self.contexts[key]
        if installed.reduction is None:
            express, installed.express = installed.express, None
            self._expresses.pop(key, None)
            installed.reduction = (
                express.unfold(installed.manager)
                if express
                else Reduction(key, installed.blueprint, self._shared, installed.manager)
            )
        installed.reduction.deadline, self._busy[key] = now, installed.reduction
        return installed.reduction

    def _receive_stream(self, key: bytes, parcel: Parcel, hop: Hop, now: float) -> None:
        installed = self._active(key)
        if installed.timetable and not (installed.express or installed.reduction):
            installed.express = Express(key, installed.timetable, self._shared)
            self._expresses[key] = installed.express
        if not (installed.express and installed.express.take_data(parcel, hop, now)):
            self._reduction(key, now).receive_stream(parcel, hop, now)
        installed.expiry = now + self.profile.lease

    def _receive_progress(self, key: bytes, frame: bytes, hop: Hop, now: float) -> None:
        if self.profile.hardware:
            raise FrameError("unsupported", "hardware takes no PROGRESS")
        installed = self._active(key)
        if not (installed.express and installed.express.take_progress(frame, hop, now)):
            self._reduction(key, now).receive_progress(frame, hop, now)
        elif installed.express.deadline == NEVER:
            del self._expresses[key]
            installed.reported = True
            self._complete(key, now)

    def _receive_control(self, frame: bytes, hop: Hop, now: float) -> None:
        station, hardware = self.station, self.profile.hardware
        mtu = max(self.profile.mtus, default=0) if hardware else LARGEST_MTU
        header, body = read_control(frame, mtu)
        check_control(header, station.mac, station.manager_mac, hardware)
        if hop.port != station.manager_port:
            raise FrameError("V8", "CONTROL did not arrive on the manager's port")
        reply = station.manager_mac, station.mac, header.key, header.transaction_id
        if header.control_command == Command.CAPS_QUERY and not hardware:
            # The query names no MTU, so the pages fit the smallest.
            pages = encode_pages(self.profile.catalog(), MTUS[0])
            for index, page in enumerate(pages):
                place = index, len(pages)
                response = control_frame(*reply, Command.CAPS_RESPONSE, body=page, fragment=place)
                self.outbox.append((response, hop))
            return
        answer = self._execute if hardware else self._execute_once
        status = answer(header, frame, body, hop, now)
        self.outbox.append((control_frame(*reply, Command.ACK, status=status), hop))

    def _execute_once(
        self, header: ControlHeader, frame: bytes, body: bytes, hop: Hop, now: float
    ) -> int:
        if header.control_command == Command.STAGE:
            self._admit(body)  # an invalid frame gets no answer, whatever the state
        elif header.control_command == Command.CAPS_RESPONSE:
            read_page(body)
        installed = self.contexts.get(header.key)
        if installed and installed.commit == frame:
            installed.expiry = now + self.profile.lease
            return _OK
        transaction = header.key, header.control_command, header.transaction_id
        if recorded := self._transactions.get(transaction):
            return recorded[1] if recorded[0] == frame else ControlStatus.TRANSACTION_CONFLICT
        status = self._execute(header, frame, body, hop, now)
        self._transactions[transaction] = frame, status
        if len(self._transactions) > _MOST_TRANSACTIONS:
            self._transactions.popitem(last=False)
        return status

    def _execute(
        self, header: ControlHeader, frame: bytes, body: bytes, hop: Hop, now: float
    ) -> int:
        key, command, hardware = header.key, header.control_command, self.profile.hardware
        job, group, group_generation, operation, operation_generation = KEY.unpack(key)
        family, generation = (job, group, operation), (group_generation, operation_generation)
        if not hardware and generation < self._generations.get(family, generation):
            return ControlStatus.STALE_GENERATION
        if command == Command.STAGE:
            return self._stage(key, family, generation, body, hop, now)
        installed = self.contexts.get(key)
        if command == Command.COMMIT:
            if not installed or installed.commit:
                return _BAD_STATE
            installed.commit, installed.expiry = frame, now + self.profile.lease
        elif command == Command.RELEASE:
            if not (installed and installed.commit and self._is_finished(key, installed, now)):
                return _BAD_STATE
            self._remove(key)
            self.counts["released"] += 1
        elif command != Command.ABORT:
            return ControlStatus.INVALID if installed or hardware else _BAD_STATE
        elif installed:
            self._remove(key)
        return _OK

    def _is_finished(self, key: bytes, installed: _Installed, now: float) -> bool:
        if installed.express and installed.express.is_summed:
            return True
        reduction = self._reduction(key, now)
        reduction.poll(now)  # DATA that came just before must still be summed
        return reduction.finished

    def _judge(self, body: bytes) -> tuple[int, Blueprint | None, Timetable | None]:
        status, _, context = admit(body, self.station)
        if context is None:
            return status, None, None
        blueprint = Blueprint(context, self._shared)
        return status, blueprint, Timetable.of(blueprint, self._shared)

    def _stage(
        self, key: bytes, family: Family, generation: Generation, body: bytes, hop: Hop, now: float
    ) -> int:
        profile = self.profile
        if family[0] in self._former_jobs:  # nothing would ever remove it from hardware
            raise FrameError("stale", "the manager of this key is gone")
        status, blueprint, timetable = self._admit(body)
        if profile.hardware and status:
            return status
        if family in self._families:
            return _BAD_STATE
        if len(self.contexts) >= profile.maximum_contexts:
            return ControlStatus.NO_RESOURCE
        if family in self._generations and generation <= self._generations[family]:
            return ControlStatus.STALE_GENERATION
        if blueprint is None:
            return status
        record = blueprint.context.record
        intervals = self.reserved_intervals + record.window_intervals
        size = self.reserved_bytes + record.window_bytes
        if intervals > profile.window_intervals or size > profile.window_bytes:
            return ControlStatus.NO_RESOURCE
        self.reserved_intervals, self.reserved_bytes = intervals, size
        self.contexts[key] = _Installed(blueprint, timetable, family, hop, now + profile.lease)
        self._families[family] = key
        self._generations[family] = generation
        self._generations.move_to_end(family)
        if len(self._generations) > (1 if profile.hardware else _MOST_FAMILIES):
            self._generations.popitem(last=False)
        self._sweep_at = min(self._sweep_at, now + profile.lease)
        return _OK

    def _remove(self, key: bytes) -> None:
        installed = self.contexts.pop(key)
        record = installed.blueprint.context.record
        self.reserved_intervals -= record.window_intervals
        self.reserved_bytes -= record.window_bytes
        del self._families[installed.family]
        self._busy.pop(key, None)
        self._expresses.pop(key, None)
