"""Who gets RESULT, when, and in what frames."""

from itertools import groupby

from prism.capture.conform import oracle
from prism.capture.conform.bench import Bench, check
from prism.capture.conform.cases import Group
from prism.capture.conform.operation import Operation, Shape, Term
from prism.capture.conform.peer import group
from prism.exact.formats import NATIVE_FORMATS, Accumulator, Format
from prism.wire.codes import MTU_MASKS, Command, Opcode, ProgressStatus
from prism.wire.context import most_children

CASES = Group("result", "4.1, 6.2")
_HARDWARE_VALUE_BYTES = {1500: 1408, 576: 512}


def _run(length: int, shape: Shape, bench: Bench) -> None:
    Operation(bench, length, shape).run()


CASES.add("one-element", _run, 1, Shape())
CASES.add("one-rank", _run, 5, Shape((Format.FP32,)))
CASES.add("reduce-to-the-first", _run, 5, Shape(root=0))
CASES.add("reduce-to-the-last", _run, 5, Shape(root=1))
for _mtu in MTU_MASKS:
    CASES.add(f"full-frames-at-mtu-{_mtu}", _run, _mtu // 4 + 1, Shape(mtu=_mtu))


@CASES.case()
def most_ranks(bench: Bench) -> None:
    probe = Operation(bench)
    limits, mtu = probe.limits, probe.record.mtu
    room = min(limits.window_intervals, limits.window_bytes // (mtu + 14), limits.maximum_bindings)
    terms = min(limits.maximum_terms, 1 << min(limits.maximum_kulisch_bits - 278, 8))
    count = min(limits.maximum_children, room, terms, most_children(mtu, False))
    Operation(bench, 5, Shape((Format.FP32,) * count)).run()


@CASES.case(section="1.6")
def data_in_many_groups(bench: Bench) -> None:
    operation = Operation(bench, 180, Shape((Format.INT8, Format.FP16), mtu=1500)).start()
    for child in operation.children:
        body = b"".join(group(child.format, [value]) for value in child.values)
        bench.send(child.frame(body=body, group_count=len(child.values)))
    operation.conclude()


@CASES.case("software", "4.3")
def resent_until_acknowledged(bench: Bench) -> None:
    operation = Operation(bench).start()
    peer = operation.children[0]
    peer.answers = False
    operation.deliver(operation.children)
    bench.wait(lambda: peer.repeats, "repeat of an unacknowledged RESULT")
    operation.conclude()


@CASES.case("hardware", "6.1")
def progress_is_dropped(bench: Bench) -> None:
    operation = Operation(bench).start()
    operation.deliver(operation.children)
    operation.check_output()
    bench.send(operation.children[0].acknowledgment(1, ProgressStatus.RETRY))
    bench.settle()
    operation.do(Command.RELEASE)


@CASES.case("hardware", "6.2")
def only_after_whole_vectors(bench: Bench) -> None:
    operation = Operation(bench, 1000).start()
    first, second = operation.children
    operation.deliver([first])
    *ranges, final = second.ranges()
    operation.feed(second, *ranges)
    operation.expect_no_output("before every rank's whole vector was in")
    operation.feed(second, final)
    operation.conclude()


@CASES.case("hardware", "6.2")
def recipients_in_binding_order(bench: Bench) -> None:
    operation = Operation(bench, 1000).start()
    operation.deliver(operation.children[::-1])
    operation.conclude()
    results = [frame[:6] for _, frame in bench.frames if frame[15] == Opcode.RESULT]
    macs = [child.binding.peer_mac for child in operation.children]
    in_turn = [mac for mac, _ in groupby(results)] == macs
    check(in_turn, "the recipients were not served one after another, in binding order")


def _first_packet_id(root: int | None, bench: Bench) -> None:
    operation = Operation(bench, shape=Shape(root=root)).run()
    for peer in operation.recipients:
        seen, expected = min(peer.pieces), operation.children.index(peer) + 1
        check(seen == expected, f"RESULT for {peer.name} starts at packet {seen}, not {expected}")


CASES.add("first-packet-id", _first_packet_id, None, kind="hardware", section="4.1")
CASES.add("first-packet-id-of-reduce", _first_packet_id, 1, kind="hardware", section="4.1")


def _frame_sizes(format: Format, mtu: int, bench: Bench) -> None:
    full = _HARDWARE_VALUE_BYTES[mtu] // oracle.size(format, 0)
    operation = Operation(bench, 2 * full + 3, Shape((format,) * 2, format, root=0, mtu=mtu)).run()
    seen = [list(map(len, piece.groups)) for piece in operation.children[0].in_order()]
    expected = [[full], [full], [3]]
    check(seen == expected, f"the groups of the frames hold {seen} values, not {expected}")


for _mtu in _HARDWARE_VALUE_BYTES:
    for _format in NATIVE_FORMATS:
        _name = f"frame-size-{_format.name.lower()}-mtu-{_mtu}"
        CASES.add(_name, _frame_sizes, _format, _mtu, kind="hardware", section="6.2")


@CASES.case("hardware", "5.4")
def auto_takes_the_first_format_that_fits(bench: Bench) -> None:
    """The sums change format within tiles, which may then go as FP32 only if all fit it."""
    kinds: list[list[Term]] = [[3, 4], [0.5, 1], [2.0**20, 0], [1, 2.0**-20], [1, 2.0**-60]]
    lanes = [kinds[at // 3 % 5] for at in range(128)] + [kinds[0]] * 128 + [kinds[1]] * 128
    operation = Operation(bench, lanes, Shape(output=Format.AUTO, root=0)).run()
    for at, (format, data) in enumerate(operation.children[0].elements()):
        value = oracle.decode(data, format)
        first = next(f for f in (*NATIVE_FORMATS, Format.KULISCH) if oracle.holds(f, value))
        check(format == first, f"element {at} is {Format(format).name}, but fits {first.name}")


@CASES.case("hardware", "6.2")
def arrival_under_8_bits_takes_no_data(bench: Bench) -> None:
    shape = Shape(accumulator=Accumulator.FP32_ARRIVAL, partial=Format.FP32, kulisch_bits=7)
    operation = Operation(bench, shape=shape).start()
    operation.deliver(operation.children)
    operation.expect_no_output("at a width of 7 bits")


def _inexact(root: int | None, first: int, bench: Bench) -> None:
    """The FPGA passes it on. Software may do the same, or ignore it as the reference model does."""
    operation = Operation(bench, shape=Shape(root=root)).start()
    recipients = operation.recipients
    bench.send(operation.children[0].void_frame(first_element=first))
    bench.settle()
    if not bench.hardware and not any(peer.void for peer in recipients):
        operation.finish()
        return
    bench.wait(lambda: all(peer.void for peer in recipients), "ACCUMULATION_INEXACT for each rank")
    if bench.hardware:
        for peer in recipients:
            assert peer.void is not None
            seen = peer.void.first_element, peer.void.packet_id
            expected = 0, operation.children.index(peer) + 1
            check(seen == expected, f"its first element and packet ID are {seen}, not {expected}")
        operation.do(Command.RELEASE)


CASES.add("inexact-reaches-every-rank", _inexact, None, 0, section="5.3")
CASES.add("inexact-from-any-position", _inexact, 1, 4000, section="5.3")
