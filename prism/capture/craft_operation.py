"""The frames of a whole operation, one exchange at a time, with each frame answered at once."""

from collections.abc import Iterator

import numpy as np

from prism.capture.craft_spec import OperationSpec, SpecError, native_values
from prism.cluster.spec import rank_mac, switch_mac
from prism.documents import Place
from prism.errors import PrismError
from prism.exact import Accumulator, Array, Format, Sum, Values, arrival_sum
from prism.exact.formats import DTYPES, common_format, value_bytes
from prism.exact.rounding import nearest
from prism.protocol.bindings import incoming_route, outgoing_route
from prism.protocol.messages import Signature
from prism.protocol.planner import Plan, Settings, Site
from prism.protocol.tree import Node, parse_tree
from prism.wire.codes import ETHERNET_HEADER_BYTES, MANAGER_MAC, Command, Opcode, mac_bytes
from prism.wire.frames import control_frame, progress_frame
from prism.wire.packing import Packer
from prism.wire.train import Cargo, Route, Train, frames_of

MOST_BYTES = 1 << 30
_WINDOW_FRAMES = 2  # with two ranks, every hardware build takes this
_MANAGER = mac_bytes(MANAGER_MAC)
Named = tuple[str, bytes]  # a frame, after its kind


class Script:
    def __init__(self, spec: OperationSpec, key: bytes, place: Place) -> None:
        self._spec, self._key, self._place = spec, key, place
        try:
            tree = parse_tree(spec.tree or len(spec.inputs or "") or 2)
        except PrismError as error:
            raise SpecError((*place, "tree"), str(error)) from None
        self._tree, ranks = tree, len(tree.ranks)
        self._macs = {node.name: switch_mac(at) for at, (node, _) in enumerate(tree.walk())}
        self._formats = spec.format * ranks if len(spec.format) == 1 else spec.format
        self._check(ranks)
        self._length = len(spec.inputs[0]) if spec.inputs else spec.elements or 0
        self._plan = self._make_plan()
        self._contexts, self.kulisch_bits = self._plan.whole.contexts, self._plan.kulisch_bits
        widest = value_bytes(Format.KULISCH, self.kulisch_bits)
        output = DTYPES[self._plan.output].itemsize if self._plan.output in DTYPES else widest
        row = ranks * (4 + output) + (len(self._macs) - 1) * (widest + output)
        if self._length * row > MOST_BYTES:
            raise SpecError((*place, "elements"), "the operation is past the limit of 1 GiB")

    def _check(self, ranks: int) -> None:
        spec, place = self._spec, self._place
        if (spec.inputs is None) == (spec.elements is None):
            raise SpecError(place, "give either inputs, or elements for random ones")
        if len(self._formats) != ranks or not set(self._formats) <= DTYPES.keys():
            message = f"give one of int8, fp16, bf16 and fp32, or one for each of {ranks} ranks"
            raise SpecError((*place, "format"), message)
        if spec.root is not None and spec.root >= ranks:
            raise SpecError((*place, "root"), f"the ranks are 0 to {ranks - 1}")
        if spec.inputs is not None and len(spec.inputs) != ranks:
            message = f"there are {len(spec.inputs)} lists for {ranks} ranks"
            raise SpecError((*place, "inputs"), message)
        for rank, values in enumerate(spec.inputs or ()):
            if not values or len(values) != len((spec.inputs or [])[0]):
                raise SpecError(
                    (*place, "inputs", rank), "each rank needs as many values, and some"
                )

    def _make_plan(self) -> Plan:
        spec = self._spec
        output = spec.output or common_format(set(self._formats))
        common = 1, output, spec.root, spec.accumulator, spec.partial, spec.kulisch_bits
        try:
            return Plan(
                {r: Signature((self._length,), f, *common) for r, f in enumerate(self._formats)},
                self._tree,
                {rank: Site(rank_mac(rank)) for rank in self._tree.ranks},
                {name: Site(mac) for name, mac in self._macs.items()},
                Settings(_MANAGER, spec.mtu, _WINDOW_FRAMES),
            )
        except PrismError as error:
            raise SpecError(self._place, str(error)) from None

    def frames(self) -> list[Named]:
        root = self._tree
        frames = [*self._exchanges(Command.STAGE, 1), *self._exchanges(Command.COMMIT, 2)]
        try:
            result, _ = self._reduce(root, frames)
        except PrismError as error:
            raise SpecError((*self._place, "output"), str(error)) from None
        for node, _ in root.walk():
            for binding in self._contexts[node.name].recipients:
                route = outgoing_route(binding, self._macs[node.name], Opcode.RESULT, self._key)
                frames += self._stream(route, result)
        complete = control_frame(_MANAGER, self._macs[root.name], self._key, 3, Command.COMPLETE)
        frames += [("complete", complete)] * self._spec.progress
        return [*frames, *self._exchanges(Command.RELEASE, 4)]

    def _exchanges(self, command: Command, transaction: int) -> Iterator[Named]:
        for name, mac in self._macs.items():
            body = self._plan.whole.bodies[name] if command == Command.STAGE else b""
            request = control_frame(mac, _MANAGER, self._key, transaction, command, body=body)
            yield command.name.lower(), request
            yield "ack", control_frame(_MANAGER, mac, self._key, transaction, Command.ACK)

    def _reduce(self, node: Node, frames: list[Named]) -> tuple[list[Cargo], list[Values]]:
        """Adds the DATA below a node to the frames. Returns what it sends on, and terms of that."""
        context = self._contexts[node.name]
        terms: list[Values] = []
        for child, binding in zip(node.children, context.children, strict=True):
            if isinstance(child, Node):
                cargo, below = self._reduce(child, frames)
                terms += below
            else:
                values, format = self._input(child), self._formats[child]
                cargo = [self._packer(format).wrap(values, 0, format)]
                terms.append(values)
            route = incoming_route(binding, self._macs[node.name], Opcode.DATA, self._key)
            frames += self._stream(route, cargo)
        if self._spec.accumulator == Accumulator.FP32_ARRIVAL:
            terms = [arrival_sum(terms)]
        policy = context.record.partial_policy if context.parent else context.record.output_policy
        return self._packer(policy).pack(Sum(terms), 0), terms

    def _packer(self, policy: int) -> Packer:
        return Packer(policy, self._length, self._spec.mtu, self.kulisch_bits)

    def _input(self, rank: int) -> Array:
        spec, format = self._spec, self._formats[rank]
        if spec.inputs:
            return native_values(spec.inputs[rank], format, (*self._place, "inputs", rank))
        # Unlike its newer generators, NumPy keeps this one the same in every release.
        generator = np.random.RandomState([spec.seed, rank])
        if format == Format.INT8:
            most = 127 // len(self._formats)
            return generator.randint(-most, most + 1, self._length, np.int8)
        return nearest(generator.standard_normal(self._length), DTYPES[format])

    def _stream(self, route: Route, cargo: list[Cargo]) -> Iterator[Named]:
        kind, packet_id = Opcode(route.opcode).name.lower(), 0
        credit = _WINDOW_FRAMES, _WINDOW_FRAMES * (self._spec.mtu + ETHERNET_HEADER_BYTES)
        for each in cargo:
            for count, frame in enumerate(frames_of(Train(route, packet_id, each)), 1):
                yield kind, frame
                if self._spec.progress:
                    end = min(each.end, each.first + count * each.per_frame)
                    answer = progress_frame(route, packet_id, end, credit, 0, end == self._length)
                    yield "progress", answer
                packet_id += 1
