"""A second switch for the suite to pass, which streams as the reference model is described to.

It answers every frame, returns credit on commit, compares duplicates, holds whole vectors, and has
the model's small limits. So it differs from our switch wherever the protocol leaves a choice.
"""

from dataclasses import replace

from prism.backends import create_backend
from prism.errors import FrameError, NotRepresentableError
from prism.exact import Accumulator, Sum, arrival_sum
from prism.exact.compact import concatenate
from prism.protocol.admission import Station
from prism.protocol.bindings import answered_route, check_route, incoming_route, outgoing_route
from prism.protocol.machine import NEVER
from prism.protocol.profile import SOFTWARE
from prism.protocol.switch import Switch
from prism.wire.codes import MANAGER_MAC, NODE_MAC, Opcode, ProgressStatus, mac_bytes
from prism.wire.frames import (
    destination_endpoint,
    progress_frame,
    read_progress,
    read_train,
    read_values,
)
from prism.wire.packing import Packer
from prism.wire.train import Train

ACCEPTED, DUPLICATE, RETRY, OUT_OF_WINDOW, REJECTED = ProgressStatus
NODE = mac_bytes(NODE_MAC)
LIMITS = replace(
    SOFTWARE,
    maximum_terms=2**20,
    mtus=(576, 1500, 9000),
    window_intervals=32,
    window_bytes=65536,
    maximum_children=8,
    maximum_bindings=16,
)


class Window:
    """The table of section 4.2."""

    def __init__(self, record, streams):
        self.intervals = record.window_intervals // streams
        self.bytes = record.window_bytes // streams
        self.span = max(1, self.bytes // (record.mtu + 14)) * record.mtu
        self.watermark, self.pending, self.committed = 0, [], []

    def credit(self):
        held = sum(len(frame) for _, _, frame, _ in self.pending)
        return self.intervals - len(self.pending), self.bytes - held

    def judge(self, number, cargo, frame):
        for other, _, kept, _ in self.pending + self.committed[-self.intervals :]:
            if other == number:
                return DUPLICATE if kept == frame else None
        is_old = self.committed and number <= self.committed[-1][0]
        if is_old or cargo.first < self.watermark or cargo.end > self.watermark + self.span:
            return OUT_OF_WINDOW
        for other, held, _, _ in self.pending:
            if held.first < cargo.end and cargo.first < held.end:
                return REJECTED
            if (other < number) != (held.first < cargo.first):
                return None
        intervals, size = self.credit()
        return ACCEPTED if intervals and len(frame) <= size else RETRY

    def store(self, *entry):
        self.pending.append(entry)
        while ready := [each for each in self.pending if each[1].first == self.watermark]:
            self.pending = [each for each in self.pending if each is not ready[0]]
            self.committed += ready
            self.watermark = ready[0][1].end

    def holes(self):
        spans = sorted((cargo.first, cargo.end) for _, cargo, _, _ in self.pending)
        ends = [self.watermark, *(end for _, end in spans)]
        return [(end, first) for end, (first, _) in zip(ends, spans, strict=False) if end < first]

    def values(self):
        return concatenate([values for *_, values in self.committed])


class Operation:
    """Stands where the switch keeps its `Reduction`."""

    error, resend_at = None, NEVER

    def __init__(self, key, context, outbox):
        self.key, self.context, self.record, self.outbox = key, context, context.record, outbox
        self.bindings = {each.local_endpoint: each for each in context.bindings}
        self.windows = {
            each.local_endpoint: Window(self.record, context.receive_streams)
            for each in context.bindings
            if each is not context.parent or each.flags
        }
        self.unacknowledged, self.started, self.deadline = {}, set(), NEVER

    def has(self, bindings):
        marks = [self.windows[each.local_endpoint].watermark for each in bindings]
        return min(marks) == self.record.element_count

    @property
    def finished(self):
        return self.has([self.bindings[endpoint] for endpoint in self.windows])

    @property
    def delivered(self):
        return bool(self.started) and not self.unacknowledged

    def receive_stream(self, frame, hop, now):
        record, endpoint = self.record, destination_endpoint(frame)
        if endpoint not in self.windows:
            raise FrameError("V22", "no such stream")
        binding, window, self.hop = self.bindings[endpoint], self.windows[endpoint], hop
        route, number, cargo = read_train(frame, record.mtu, record.kulisch_bits)
        opcode = Opcode.RESULT if binding is self.context.parent else Opcode.DATA
        check_route(route, incoming_route(binding, NODE, opcode, self.key))
        if cargo.end > record.element_count or cargo.last != (cargo.end == record.element_count):
            raise FrameError("V25", "out of range")
        values = read_values(cargo, record.kulisch_bits, binding.formats)
        status = window.judge(number, cargo, frame)
        if status == ACCEPTED:
            window.store(number, cargo, frame, values)
        if status is not None:
            state = window.watermark, window.credit(), status, self.has([binding]), window.holes()
            self.outbox.append((progress_frame(route, number, *state), hop))

    def receive_progress(self, frame, hop, now):
        header = read_progress(frame, self.record.mtu).header
        name = header.destination_endpoint, header.packet_id
        if train := self.unacknowledged.get(name):
            check_route(answered_route(header, train.route.opcode), train.route)
            del self.unacknowledged[name]

    def poll(self, now):
        context, record, parent = self.context, self.record, self.context.parent
        if now >= self.resend_at:
            self.outbox += [(train, self.hop) for train in self.unacknowledged.values()]
            self.resend_at = now + 0.1
        if self.has(context.children) and "sum" not in self.started:
            self.started.add("sum")
            terms = [self.windows[child.local_endpoint].values() for child in context.children]
            if record.accumulator == Accumulator.FP32_ARRIVAL:
                terms = [arrival_sum(terms[::-1])]
            if parent:
                self.send(terms, record.partial_policy, Opcode.DATA, [parent], now)
            else:
                self.send(terms, record.output_policy, Opcode.RESULT, context.recipients, now)
        if parent and parent.flags and self.has([parent]) and "down" not in self.started:
            self.started.add("down")
            terms = [self.windows[parent.local_endpoint].values()]
            self.send(terms, record.output_policy, Opcode.RESULT, context.recipients, now)
        self.deadline = self.resend_at if self.unacknowledged else NEVER

    def send(self, terms, policy, opcode, bindings, now):
        record, self.resend_at = self.record, now + 0.1
        packer = Packer(policy, record.element_count, record.mtu, record.kulisch_bits)
        try:
            loads = packer.pack(Sum(terms), 0)
        except NotRepresentableError:
            return
        frames = [load.cut(at, at + 1) for load in loads for at in range(load.frames)]
        for binding in bindings:
            for number, cargo in enumerate(frames):
                train = Train(outgoing_route(binding, NODE, opcode, self.key), number, cargo)
                self.unacknowledged[binding.local_endpoint, number] = train
                self.outbox.append((train, self.hop))


class ModelNode(Switch):
    def __init__(self):
        super().__init__(Station(LIMITS, NODE, mac_bytes(MANAGER_MAC)), create_backend("numpy"))

    def _active(self, key):
        installed = self.contexts.get(key)
        if installed and installed.commit and not installed.reduction:
            installed.reduction = Operation(key, installed.blueprint.context, self.outbox)
        return super()._active(key)
