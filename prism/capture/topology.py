"""The tree that an operation's contexts describe, and the streams that it calls for."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from prism.capture.names import NO_KEY, mac_text
from prism.capture.operations import EITHER, context_in
from prism.capture.reader import UNKNOWN_MAC
from prism.errors import FrameError
from prism.protocol.bindings import check_route, incoming_route, outgoing_route
from prism.wire.codes import ANY_FORMAT, FORMAT_MASKS, Opcode, PeerKind, Role
from prism.wire.context import Context
from prism.wire.layout import BindingRecord, ContextRecord
from prism.wire.train import Route

_TREE_WIDE = ("element_count", "kulisch_bits", "accumulator", "output_policy", "collective")


class Flow(NamedTuple):
    """What a stream is held to. With no record, its context is not in the capture."""

    record: ContextRecord | None = None
    formats: int = ANY_FORMAT


class Junction(NamedTuple):
    """One node's streams."""

    record: ContextRecord | None
    inputs: list[Route]
    partial: Route | None
    from_parent: Route | None
    results: list[Route]


class Topology:
    def __init__(self, contexts: dict[bytes, Context]) -> None:
        self.contexts = contexts
        self.flows: dict[Route, Flow] = {}
        self.flaws: list[tuple[bytes, str]] = []  # each with the node whose STAGE shows it
        self.junctions = [self._junction(mac, context) for mac, context in contexts.items()]
        self.record = next((context.record for context in contexts.values()), None)
        peers = [binding for context in contexts.values() for binding in context.bindings]
        self.ranks = {b.peer_mac: b.rank_id for b in peers if b.peer_kind == PeerKind.RANK}
        self.unstaged = {b.peer_mac for b in peers} - self.ranks.keys() - contexts.keys()
        # The streams that no captured node sends: the operation's inputs.
        self.sources = [
            route
            for junction in self.junctions
            for route in junction.inputs
            if route.source_mac not in contexts
        ]
        self._rank_ids = {
            (mac, child.local_endpoint): child.rank_id
            for mac, context in contexts.items()
            for child in context.children
            if child.peer_kind == PeerKind.RANK
        }
        self.aliases: dict[Route, Route] = {}  # as DATA, RESULT and PROGRESS show them, cooked too
        for route in self.flows:
            answered = route._replace(opcode=EITHER)
            cooked = route._replace(destination_mac=UNKNOWN_MAC)
            for alias in (route, cooked, answered, answered._replace(source_mac=UNKNOWN_MAC)):
                self.aliases[alias] = route
        for mac, context in contexts.items():
            self._check_neighbours(mac, context)
        self._link_names = {route: self._link_name(route) for route in self.flows}
        tops = [m for m, c in contexts.items() if not c.parent or c.parent.peer_mac not in contexts]
        seen: set[bytes] = set()
        self.text = ", ".join(self._describe(top, seen, 0) for top in tops)

    def _junction(self, mac: bytes, context: Context) -> Junction:
        record, parent = context.record, context.parent

        def incoming(binding: BindingRecord, opcode: int) -> Route:
            route = incoming_route(binding, mac, opcode, NO_KEY)
            formats = self.flows.get(route, Flow()).formats & binding.formats
            self.flows[route] = Flow(record, formats)
            return route

        def outgoing(binding: BindingRecord, opcode: int, policy: int) -> Route:
            route = outgoing_route(binding, mac, opcode, NO_KEY)
            flow = self.flows.get(route, Flow(record))
            self.flows[route] = Flow(flow.record, flow.formats & FORMAT_MASKS[policy])
            return route

        return Junction(
            record,
            [incoming(child, Opcode.DATA) for child in context.children],
            outgoing(parent, Opcode.DATA, record.partial_policy) if parent else None,
            incoming(parent, Opcode.RESULT) if parent and parent.flags else None,
            [outgoing(child, Opcode.RESULT, record.output_policy) for child in context.recipients],
        )

    def _check_neighbours(self, mac: bytes, context: Context) -> None:
        for name in _TREE_WIDE:
            ours, theirs = getattr(context.record, name), getattr(self.record, name)
            if ours != theirs:
                self.flaws.append((mac, f"{name} is {ours} here, but {theirs} at another node"))
        if not context.parent or context.parent.peer_mac not in self.contexts:
            return
        up, terms = context.parent, context.record.original_terms
        mirror = mac, up.peer_endpoint, up.local_endpoint, up.flags, terms
        if mirror not in [
            (b.peer_mac, b.local_endpoint, b.peer_endpoint, b.flags, b.original_terms)
            for b in self.contexts[up.peer_mac].children
        ]:
            message = "the parent has no binding with this node's endpoints, result flag and terms"
            self.flaws.append((mac, message))

    def _describe(self, mac: bytes, seen: set[bytes], depth: int) -> str:
        if mac not in self.contexts or mac in seen or depth > 64:
            return mac_text(mac)
        seen.add(mac)
        context = self.contexts[mac]
        ranks = [str(c.rank_id) for c in context.children if c.peer_kind == PeerKind.RANK]
        nodes = {c.peer_mac: None for c in context.children if c.peer_kind != PeerKind.RANK}
        parts = [self._describe(node, seen, depth + 1) for node in nodes]
        parts += [f"rank{'s' * (len(ranks) > 1)} {' '.join(ranks)}"] if ranks else []
        return f"{Role(context.record.role).name} {mac_text(mac)} ({', '.join(parts)})"

    def rank_of(self, route: Route) -> int | None:
        """The rank at the lower end of a stream, if there is one."""
        if route.opcode == Opcode.DATA:
            return self._rank_ids.get((route.destination_mac, route.destination_endpoint))
        return self._rank_ids.get((route.source_mac, route.source_endpoint))

    def link_name(self, route: Route) -> tuple[str, str]:
        """The sender and the receiver."""
        return self._link_names.get(route) or self._link_name(route)

    def _link_name(self, route: Route) -> tuple[str, str]:
        sender, receiver = mac_text(route.source_mac), mac_text(route.destination_mac)
        if (rank := self.rank_of(route)) is None:
            return sender, receiver
        return (
            (f"rank {rank}", receiver) if route.opcode == Opcode.DATA else (sender, f"rank {rank}")
        )

    def objection(self, route: Route) -> FrameError | None:
        """Why a route that no binding calls for is wrong, unless a missing STAGE may bind it."""
        receiver, sender = route.destination_mac, route.source_mac
        expected = None
        if receiver in self.contexts:
            expected = self._bound(receiver, route.destination_endpoint, incoming=True)
        elif sender in self.contexts:
            expected = self._bound(sender, route.source_endpoint, incoming=False)
        elif not self.contexts or (self.unstaged and not {receiver, sender} & self.ranks.keys()):
            return None
        elif receiver not in self.ranks and receiver != UNKNOWN_MAC:
            return FrameError("V21", f"no context is staged at {mac_text(receiver)}")
        if expected is None:
            ends = f"{route.source_endpoint} and {route.destination_endpoint}"
            return FrameError("V22", f"no binding joins these MACs at endpoints {ends}")
        if receiver == UNKNOWN_MAC:
            route = route._replace(destination_mac=expected.destination_mac)
        if route.opcode == EITHER:
            route = route._replace(opcode=expected.opcode)
        try:
            check_route(route, expected)
        except FrameError as error:
            return error
        return FrameError("V23", "the binding does not have the result flag")

    def _bound(self, mac: bytes, endpoint: int, incoming: bool) -> Route | None:
        context = self.contexts[mac]
        for binding in context.bindings:
            if binding.local_endpoint == endpoint:
                opcode = Opcode.RESULT if (binding is context.parent) == incoming else Opcode.DATA
                return (incoming_route if incoming else outgoing_route)(
                    binding, mac, opcode, NO_KEY
                )
        return None

    def guess_junctions(self, routes: Iterable[Route]) -> list[Junction]:
        """Nodes whose STAGE is missing, going by the streams alone."""
        around: dict[tuple[bytes, int, bool], list[Route]] = {}
        for route in routes:
            around.setdefault((route.destination_mac, route.opcode, True), []).append(route)
            around.setdefault((route.source_mac, route.opcode, False), []).append(route)
        return [
            Junction(
                None,
                inputs,
                around.get((mac, Opcode.DATA, False), [None])[0],
                around.get((mac, Opcode.RESULT, True), [None])[0],
                around.get((mac, Opcode.RESULT, False), []),
            )
            for (mac, opcode, inward), inputs in around.items()
            if inward and opcode == Opcode.DATA and mac not in self.contexts
        ]


@lru_cache(256)
def topology_of(stages: tuple[tuple[bytes, bytes], ...]) -> Topology:
    """From each node's MAC and STAGE body."""
    return Topology({mac: context_in(body) for mac, body in stages})
