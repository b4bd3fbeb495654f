"""A single switch's operation on a short vector, for as long as it goes as predicted.

It sends just what a `Reduction` would, for far less work, and turns into one at the first surprise.
"""

from prism.errors import PrismError
from prism.exact import Accumulator, Array
from prism.protocol.bindings import incoming_route, outgoing_route
from prism.protocol.machine import NEVER, Hop
from prism.protocol.prediction import ANY_KEY, Prediction, is_brief, outline
from prism.protocol.reduction import Blueprint, Reduction, Shared
from prism.protocol.sender import ANSWER_DELAY
from prism.wire.codes import SHORTEST_FRAME, Collective, Opcode, Role, formats_in
from prism.wire.train import Cargo, Parcel


class Timetable:
    """The predictions for every operation of one blueprint, by child."""

    def __init__(self, blueprint: Blueprint, shared: Shared) -> None:
        mac = shared.station.mac
        context, window = blueprint.context, blueprint.window
        self.blueprint, self.data, self.results = blueprint, [], []
        for child in context.children:
            up = incoming_route(child, mac, Opcode.DATA, ANY_KEY)
            down = outgoing_route(child, mac, Opcode.RESULT, ANY_KEY)
            self.data.append(Prediction(up, formats_in(child.formats)[0], window))
            self.results.append(Prediction(down, context.record.output_policy, window))
        self.round_trips = [shared.round_trip(child.peer_mac) for child in context.children]
        self.by_data = {each.values_outline: index for index, each in enumerate(self.data)}
        self.by_answer = {outline(each.answer(ANY_KEY)): i for i, each in enumerate(self.results)}

    @staticmethod
    def of(blueprint: Blueprint, shared: Shared) -> Timetable | None:
        context, record = blueprint.context, blueprint.context.record
        formats = {format for child in context.children for format in formats_in(child.formats)}
        is_plain = (
            record.role == Role.SINGLE
            and (record.accumulator, record.collective)
            == (Accumulator.KULISCH_FIXED, Collective.ALLREDUCE)
            and all(is_brief(each, blueprint.window) for each in (*formats, record.output_policy))
        )
        return Timetable(blueprint, shared) if is_plain else None


class Express:
    __slots__ = (
        "_arrived",
        "_cargo",
        "_hops",
        "_sent_at",
        "_shared",
        "_terms",
        "_timetable",
        "_unanswered",
        "deadline",
        "key",
    )

    def __init__(self, key: bytes, timetable: Timetable, shared: Shared) -> None:
        self.key, self._timetable, self._shared = key, timetable, shared
        self.deadline = NEVER  # when it must become a `Reduction`
        self._arrived: list[tuple[Parcel, Hop, float]] = []
        self._terms: dict[int, Array] = {}
        self._hops: dict[int, Hop] = {}
        self._sent_at: float | None = None
        self._cargo: list[Cargo] = []
        self._unanswered: set[int] = set()

    @property
    def is_summed(self) -> bool:
        return self._sent_at is not None

    def take_data(self, parcel: Parcel, hop: Hop, now: float) -> bool:
        timetable, hops = self._timetable, self._hops
        index = timetable.by_data.get(outline(parcel))
        children = timetable.blueprint.context.children
        if index is None or index in hops or hop.port != children[index].local_port:
            return False
        values = timetable.data[index].values(parcel)
        if values is None:
            return False
        self._terms[index], hops[index] = values, hop
        self._arrived.append((parcel, hop, now))
        if len(hops) == len(children):
            self._send_sum(now)
        elif self.deadline == NEVER:
            self.deadline = now + ANSWER_DELAY
        return True

    def take_progress(self, frame: bytes, hop: Hop, now: float) -> bool:
        index = self._timetable.by_answer.get(outline(frame))
        if (
            index not in self._unanswered
            or hop != self._hops[index]
            or len(frame) != SHORTEST_FRAME
        ):
            return False
        self._unanswered.remove(index)
        self._timetable.round_trips[index].sample(now - (self._sent_at or 0))
        if not self._unanswered:
            self.deadline, self._cargo = NEVER, []
        return True

    def unfold(self, manager: Hop) -> Reduction:
        reduction = Reduction(self.key, self._timetable.blueprint, self._shared, manager)
        for arrival in self._arrived:
            reduction.receive_stream(*arrival)
        if self._sent_at is not None:
            for index, hop in self._hops.items():
                unanswered = self._cargo if index in self._unanswered else []
                frames = self._timetable.data[index].frames
                reduction.assume_summed(index, hop, frames, unanswered, self._sent_at)
        return reduction

    def _send_sum(self, now: float) -> None:
        timetable, shared = self._timetable, self._shared
        blueprint, self.deadline = timetable.blueprint, now
        if blueprint.window.length > shared.lanes_in_a_step:
            return
        try:
            total = shared.backend.add([self._terms[index] for index in range(len(self._terms))])
            self._cargo = [cargo] = blueprint.packer.pack(total, 0)
        except PrismError:
            return  # the reduction meets the same error, and reports it
        self._arrived, self._terms, self._sent_at = [], {}, now
        self._unanswered = set(self._hops)
        shared.counts["elements"] += cargo.count
        for index, prediction in enumerate(timetable.results):
            shared.outbox.append((prediction.parcel(self.key, cargo.payload), self._hops[index]))
        self.deadline = now + min([each.timeout for each in timetable.round_trips])
