"""From the ranks' signatures and the tree to each switch's context and each rank's ticket."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prism.errors import InputError
from prism.exact.formats import DTYPES, Accumulator, Format, minimum_bits, type_name
from prism.protocol.admission import Station, admit
from prism.protocol.machine import Hop
from prism.protocol.messages import Signature, Ticket
from prism.protocol.profile import SOFTWARE, Profile
from prism.protocol.tree import Node
from prism.wire.codes import (
    ETHERNET_HEADER_BYTES,
    FORMAT_MASKS,
    MTUS,
    NATIVE_MASK,
    NO_ID,
    Collective,
    FormatBit,
    PeerKind,
    Role,
)
from prism.wire.context import RESERVED, Context, most_children
from prism.wire.layout import CONTEXT, BindingRecord, ContextRecord
from prism.wire.train import values_per_frame

UPWARD_ENDPOINT = 1  # every member's own end of the edge to its parent
FIRST_CHILD_ENDPOINT = 10
STREAM_BYTES = 8 << 20  # the largest window of one stream; each turn has a high fixed cost
_SMALL_WINDOW = 8
_SHARE = 4  # one operation takes at most this part of a switch's windows


@dataclass(frozen=True)
class Site:
    """Where a rank or a switch is, and what its link can carry."""

    mac: bytes
    hop: Hop = field(default_factory=Hop)  # a switch's, as the manager reaches it
    mtu: int = MTUS[-1]
    buffer_bytes: int = 1 << 40  # what can wait for it in the link without being dropped
    # A switch's port for "manager", "parent", a child's name or "rank3". The default is 0.
    ports: Mapping[str, int] = field(default_factory=dict)
    # Stands in for the capability pages of a switch that has none.
    profile: Profile = SOFTWARE
    buffer_frames: int = 1 << 30


@dataclass(frozen=True)
class Settings:
    manager_mac: bytes
    mtu: int | None = None  # None for the largest that every link and switch takes
    window_frames: int | None = None


class Part(NamedTuple):
    """One operation: a whole call, or as much of it as the switches take at once."""

    contexts: dict[str, Context]
    bodies: dict[str, bytes]
    tickets: dict[int, Ticket]


def describe(signature: Signature) -> str:
    kind = "allreduce" if signature.root is None else f"reduce to rank {signature.root}"
    terms = type_name(signature.format) if signature.format in DTYPES else "terms"
    words = [f"{kind} of {terms} {signature.shape or ()}"]
    if signature.output not in (signature.format, None):
        words.append(f"into {type_name(signature.output or 0)}")
    if signature.accumulator != Accumulator.KULISCH_FIXED:
        words.append("under fp32_arrival")
    if signature.partial:
        words.append(f"with {type_name(signature.partial)} partials")
    if signature.kulisch_bits:
        words.append(f"at {signature.kulisch_bits} bits")
    return " ".join(words)


def agree(one: Signature, other: Signature) -> bool:
    open_fields = ((one.shape, other.shape), (one.output, other.output))
    return one[4:] == other[4:] and all(a == b or a is None or b is None for a, b in open_fields)


class Plan:
    """How one kind of call runs. Raises `InputError` if the switches cannot run it."""

    def __init__(
        self,
        signatures: Mapping[int, Signature],
        tree: Node,
        seats: Mapping[int, Site],
        switches: Mapping[str, Site],
        settings: Settings,
    ) -> None:
        self.signatures, self.tree = signatures, tree
        self._seats, self._settings = seats, settings
        self._switches = {node.name: switches[node.name] for node, _ in tree.walk()}
        every = list(signatures.values())
        self._common = common = every[0]
        shape = next((each.shape for each in every if each.shape is not None), None)
        if shape is None:
            raise InputError("no rank gave a term, so the result has no shape")
        self.shape, self.length = shape, math.prod(shape)
        self.output = next(each.output for each in every if each.output is not None)
        self._terms = sum(each.terms for each in every)
        self.kulisch_bits = common.kulisch_bits or minimum_bits(self._terms)
        profiles = [site.profile for site in self._switches.values()]
        self.reliable = not any(profile.hardware for profile in profiles)
        self.longest_part = min(self.length, *(profile.maximum_elements for profile in profiles))
        self.in_parts = not self.reliable or self.longest_part < self.length
        self.confirmed = self.in_parts or common.root is not None
        self.recipients = set(signatures) if common.root is None else {common.root}
        self._formats = {each.format for each in every}
        self._partial = common.partial or self._usual_partial()
        self._mtu = self._choose_mtu()
        self._windows = {node.name: self._choose_window(node, up) for node, up in tree.walk()}
        self.whole = self.part(0, self.longest_part or 1)
        for name, body in self.whole.bodies.items():
            self._check(name, body)

    def part(self, first: int, count: int) -> Part:
        contexts = {node.name: self._context(node, up, count) for node, up in self.tree.walk()}
        tickets = {}
        for node, _ in self.tree.walk():
            site = self._switches[node.name]
            for endpoint, rank in enumerate(node.children, FIRST_CHILD_ENDPOINT):
                if isinstance(rank, int):
                    tickets[rank] = Ticket(
                        signature=self.signatures[rank],
                        shape=self.shape,
                        output=self.output,
                        kulisch_bits=self.kulisch_bits,
                        mtu=self._mtu,
                        window=self._windows[node.name],
                        switch_mac=site.mac.hex(),
                        switch_address=site.hop.address,
                        switch_endpoint=endpoint,
                        gets_result=rank in self.recipients,
                        reliable=self.reliable,
                        confirmed=self.confirmed,
                        first=first,
                        length=count,
                    )
        return Part(contexts, {name: each.encode() for name, each in contexts.items()}, tickets)

    def _usual_partial(self) -> Format:
        if self._common.accumulator == Accumulator.FP32_ARRIVAL:
            return Format.FP32
        # Sums of integers always narrow. For floats, choosing groups costs more than it saves.
        return Format.AUTO if self._formats == {Format.INT8} else Format.KULISCH

    def _choose_mtu(self) -> int:
        places = {f"switch {name}": site.mtu for name, site in self._switches.items()}
        places |= {f"rank {rank}": self._seats[rank].mtu for rank in self.signatures}
        narrowest = min(places, key=places.__getitem__)
        taken = set.intersection(*(set(site.profile.mtus) for site in self._switches.values()))
        fitting = [mtu for mtu in taken if mtu <= places[narrowest]]
        mtu = self._settings.mtu or max(fitting, default=MTUS[0])
        if mtu > places[narrowest]:
            raise InputError(f"the link of {narrowest} carries MTU {places[narrowest]}, not {mtu}")
        for node, parent in self.tree.walk():
            if len(node.children) > (most := most_children(mtu, parent is not None)):
                raise InputError(
                    f"switch {node.name} has {len(node.children)} children, but a STAGE at MTU "
                    f"{mtu} holds {most}; use a deeper tree or a larger MTU"
                )
        return mtu

    def _choose_window(self, node: Node, parent: Node | None) -> int:
        """Frames for each stream into a switch, and for the results of its own ranks."""
        site, frame_bytes = self._switches[node.name], self._mtu + ETHERNET_HEADER_BYTES
        formats = {*self._formats, self.output, *[self._partial] * (len(self._switches) > 1)}
        concrete = [Format.KULISCH if format == Format.AUTO else format for format in formats]
        fewest = min(values_per_frame(format, self._mtu, self.kulisch_bits) for format in concrete)
        # A switch below the root also holds its partials, and results on their way down.
        limits = [
            self._settings.window_frames or STREAM_BYTES // frame_bytes // (3 if parent else 1)
        ]
        for seat in [self._seats[child] for child in node.children if isinstance(child, int)]:
            limits += [seat.buffer_bytes // frame_bytes, seat.buffer_frames]
        room = min(site.buffer_bytes, site.profile.window_bytes // _SHARE) // frame_bytes
        room = min(room, site.buffer_frames, site.profile.window_intervals // _SHARE)
        most = min(*limits, room // (len(node.children) + bool(parent)))
        if most > _SMALL_WINDOW:
            most &= ~1  # so that it splits into two equal steps, whose seams then line up
        return max(1, min(most, -(-self.length // fewest)))

    def _context(self, node: Node, parent: Node | None, count: int) -> Context:
        site = self._switches[node.name]
        children = tuple(
            self._child_binding(site, endpoint, child)
            for endpoint, child in enumerate(node.children, FIRST_CHILD_ENDPOINT)
        )
        upward = None
        if parent:
            upward = BindingRecord(
                local_endpoint=UPWARD_ENDPOINT,
                peer_endpoint=FIRST_CHILD_ENDPOINT + parent.children.index(node),
                local_port=site.ports.get("parent", 0),
                peer_kind=PeerKind.PRISM,
                flags=any(child.flags for child in children),
                peer_mac=self._switches[parent.name].mac,
                rank_id=NO_ID,
                original_terms=0,
                formats=FORMAT_MASKS[self.output],
                reserved=RESERVED,
            )
        if any(child.peer_kind == PeerKind.PRISM for child in children):
            role = Role.INTERNAL if parent else Role.ROOT
        else:
            role = Role.LEAF if parent else Role.SINGLE
        given = sum(FORMAT_MASKS[format] for format in self._formats)
        rank_formats = given & NATIVE_MASK | FormatBit.FP32 * (given > NATIVE_MASK)
        intervals = self._windows[node.name] * (len(children) + bool(upward and upward.flags))
        record = ContextRecord._make(CONTEXT.unpack(bytes(CONTEXT.size)))._replace(
            role=role,
            original_terms=sum(child.original_terms for child in children),
            window_intervals=intervals,
            window_bytes=intervals * (self._mtu + ETHERNET_HEADER_BYTES),
            element_count=count,
            kulisch_bits=self.kulisch_bits,
            mtu=self._mtu,
            accumulator=self._common.accumulator,
            partial_policy=self._partial,
            output_policy=self.output,
            accepted_formats=given | rank_formats | FORMAT_MASKS[self._partial],
            collective=Collective.ALLREDUCE if self._common.root is None else Collective.REDUCE,
            manager_mac=self._settings.manager_mac,
            manager_port=site.ports.get("manager", 0),
            maximum_terms=self._terms,
            rank_formats=rank_formats,
        )
        return Context(record, upward, children)

    def _child_binding(self, site: Site, endpoint: int, child: Node | int) -> BindingRecord:
        ranks: tuple[int, ...]
        if isinstance(child, Node):
            label, ranks, mac = child.name, child.ranks, self._switches[child.name].mac
            format, rank_id = self._partial, NO_ID
        else:
            label, ranks, mac = f"rank{child}", (child,), self._seats[child].mac
            format = self.signatures[child].format
            rank_id = child if format in DTYPES else NO_ID  # with several terms it acts as a leaf
        return BindingRecord(
            local_endpoint=endpoint,
            peer_endpoint=UPWARD_ENDPOINT,
            local_port=site.ports.get(label, 0),
            peer_kind=PeerKind.PRISM if rank_id == NO_ID else PeerKind.RANK,
            flags=not self.recipients.isdisjoint(ranks),
            peer_mac=mac,
            rank_id=rank_id,
            original_terms=sum(self.signatures[rank].terms for rank in ranks),
            formats=FORMAT_MASKS[format],
            reserved=RESERVED,
        )

    def _check(self, name: str, body: bytes) -> None:
        """Asks the switch's own admission rules, since an ACK would carry no reason."""
        site = self._switches[name]
        ports = [MTUS[-1]] * (site.profile.ports or 1 + max(site.ports.values(), default=0))
        manager = self._settings.manager_mac, site.ports.get("manager", 0)
        verdict = admit(body, Station(site.profile, site.mac, *manager, ports))
        if verdict.status:
            raise InputError(
                f"switch {name} ({site.profile.name}) cannot run this call: {verdict.reason}"
            )
