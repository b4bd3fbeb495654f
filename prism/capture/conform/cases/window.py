"""Windows, reordering and duplicates. Hardware answers none of these frames, so only the sum
tells what it took. Each case ends with the sum, and frames that must be refused hold wrong values.
"""

from prism.capture.conform.bench import Bench, check, need
from prism.capture.conform.cases import Group
from prism.capture.conform.operation import Operation, Shape
from prism.capture.conform.peer import Peer, packet_id
from prism.exact.formats import Accumulator, Format
from prism.wire.codes import ProgressStatus

CASES = Group("window", "4.2, 6.2")
ACCEPTED, DUPLICATE, RETRY, OUT_OF_WINDOW, REJECTED = ProgressStatus
_INT8 = (Format.INT8, Format.INT8)
_HARDWARE_SPANS = {1500: 2904, 576: 1056}
_HARDWARE_SLOTS = 16


def _begin(bench: Bench, length: int = 8, shape: Shape | None = None) -> tuple[Operation, Peer]:
    operation = Operation(bench, length, shape or Shape())
    need(bench.hardware or operation.window >= min(6, operation.shape.window), "a larger window")
    return operation.start(), operation.children[0]


def _wrong(op: Operation, peer: Peer, first: int, end: int, number: int | None = None) -> bytes:
    values = op.wrong_values(peer, end - first)
    return peer.frame(first, end, values, packet_id=number or packet_id(first) + 1)


def _end(operation: Operation) -> None:
    """For when the first child has sent everything."""
    operation.deliver(operation.children[1:])
    operation.conclude()


def _expect_state(peer: Peer, watermark: int, holes: list[tuple[int, int]]) -> None:
    seen = peer.progress[-1].header.cumulative_element, list(peer.progress[-1].holes)
    complaint = "PROGRESS has watermark {} and holes {}, not {} and {}"
    check(seen == (watermark, holes), complaint.format(*seen, watermark, holes))


@CASES.case()
def in_order(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (0, 3), (3, 4), (4, 8))
    _end(operation)


@CASES.case()
def reversed_order(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (6, 8), (4, 6), (2, 4), (0, 2))
    _end(operation)


@CASES.case()
def frames_of_unlike_sizes(bench: Bench) -> None:
    operation, peer = _begin(bench, 15)
    operation.deliver([peer], step=4)
    operation.finish(step=7)


@CASES.case()
def packet_ids_near_the_top(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.offer(peer, peer.frame(0, 4, packet_id=0), ACCEPTED)
    operation.offer(peer, peer.frame(4, 8, packet_id=2**32 - 1), ACCEPTED)
    _end(operation)


def _duplicates(shape: Shape, repeated: tuple[int, int], bench: Bench) -> None:
    operation, peer = _begin(bench, shape=shape)
    operation.feed(peer, (0, 2), (4, 8))
    for _ in range(2):
        operation.offer(peer, peer.frame(*repeated), DUPLICATE)
    operation.feed(peer, (2, 4))
    _end(operation)


CASES.add("duplicate-committed", _duplicates, Shape(), (0, 2))
CASES.add("duplicate-pending", _duplicates, Shape(), (4, 8))
_ARRIVAL = Shape(accumulator=Accumulator.FP32_ARRIVAL, partial=Format.FP32)
CASES.add("duplicate-under-fp32-arrival", _duplicates, _ARRIVAL, (0, 2))


@CASES.case()
def duplicate_stands_for_no_other_rank(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (0, 8))
    operation.offer(peer, peer.frame(), DUPLICATE)
    operation.expect_no_output("before the second rank sent any")
    _end(operation)


@CASES.case()
def duplicate_after_the_result(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.deliver(operation.children)
    operation.check_output()
    operation.offer(peer, peer.frame(), DUPLICATE)
    operation.conclude()


@CASES.case()
def duplicate_from_long_ago(bench: Bench) -> None:
    operation, peer = _begin(bench, 6, Shape(window=2))
    operation.deliver(operation.children, step=1)
    operation.offer(peer, peer.frame(0, 1), DUPLICATE, OUT_OF_WINDOW)
    operation.conclude()


@CASES.case()
def same_id_other_bytes_pending(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (4, 8))
    operation.offer(peer, _wrong(operation, peer, 4, 8, packet_id(4)), None)
    operation.feed(peer, (0, 4))
    _end(operation)


@CASES.case()
def same_id_other_bytes_committed(bench: Bench) -> None:
    """A node that keeps no committed frames cannot tell it from a duplicate."""
    operation, peer = _begin(bench)
    operation.feed(peer, (0, 4))
    frame = _wrong(operation, peer, 0, 4, packet_id(0))
    operation.offer(peer, frame, None, DUPLICATE, OUT_OF_WINDOW)
    operation.feed(peer, (4, 8))
    _end(operation)


def _refused(
    held: tuple[int, int], refused: tuple[int, int], status: ProgressStatus, bench: Bench
) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, held)
    operation.offer(peer, _wrong(operation, peer, *refused), status)
    operation.feed(peer, (4, 8) if held == (0, 4) else (0, 4))
    _end(operation)


CASES.add("new-id-below-the-watermark", _refused, (0, 4), (2, 4), OUT_OF_WINDOW)
CASES.add("across-the-watermark", _refused, (0, 4), (3, 8), OUT_OF_WINDOW)
CASES.add("overlap-inside-a-pending-frame", _refused, (4, 8), (5, 7), REJECTED)
CASES.add("overlap-from-the-watermark", _refused, (4, 8), (0, 5), REJECTED)


@CASES.case("software", "4.2")
def old_id_above_the_watermark(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (0, 4))
    operation.offer(peer, _wrong(operation, peer, 4, 8, packet_id(0) - 1), OUT_OF_WINDOW)
    operation.finish()


@CASES.case("software", "4.2")
def ids_against_element_order(bench: Bench) -> None:
    operation, peer = _begin(bench)
    operation.feed(peer, (4, 8))
    operation.offer(peer, _wrong(operation, peer, 2, 4, packet_id(7)), None)
    operation.feed(peer, (0, 4))
    _end(operation)


@CASES.case("software", "4.2")
def watermark_and_holes(bench: Bench) -> None:
    operation, peer = _begin(bench, 10)
    for sent, watermark, holes in (
        ((0, 2), 2, []),
        ((4, 6), 2, [(2, 4)]),
        ((8, 10), 2, [(2, 4), (6, 8)]),
        ((2, 4), 6, [(6, 8)]),
        ((6, 8), 10, []),
    ):
        operation.feed(peer, sent)
        _expect_state(peer, watermark, holes)
    _end(operation)


@CASES.case("software", "4.2")
def pending_frames_hold_credit(bench: Bench) -> None:
    operation, peer = _begin(bench)
    for pending, sent in enumerate([(6, 8), (2, 4)], 1):
        operation.feed(peer, sent)
        free, most = peer.progress[-1].header.credit_intervals, operation.window - pending
        check(free <= most, f"PROGRESS grants {free} intervals, but only {most} are free")
    operation.feed(peer, (0, 2), (4, 6))
    _end(operation)


@CASES.case("software", "4.2")
def full_window(bench: Bench) -> None:
    """A node may keep the last of the four credits for the frame that fills the hole."""
    operation, peer = _begin(bench, shape=Shape(window=4))
    operation.feed(peer, (1, 2), (2, 3), (3, 4))
    is_full = operation.offer(peer, peer.frame(4, 5), ACCEPTED, RETRY) == ACCEPTED
    operation.offer(peer, _wrong(operation, peer, 5, 6), RETRY)
    if not is_full:
        operation.feed(peer, (0, 1))
        operation.finish()


@CASES.case("software", "4.2")
def span(bench: Bench) -> None:
    operation, peer = _begin(bench, 1153, Shape(_INT8, Format.INT8, mtu=576, window=2))
    operation.offer(peer, _wrong(operation, peer, 1152, 1153), OUT_OF_WINDOW)
    operation.feed(peer, (1151, 1152))


@CASES.case("software", "4.2")
def vector_of_many_windows(bench: Bench) -> None:
    Operation(bench, 2000, Shape(mtu=576, window=2)).run()


@CASES.case("software", "4.2")
def window_of_one_frame(bench: Bench) -> None:
    Operation(bench, 700, Shape(mtu=576, window=1)).run()


def _hardware_span(mtu: int, bench: Bench) -> None:
    reach = _HARDWARE_SPANS[mtu]
    operation, peer = _begin(bench, reach + 1, Shape(_INT8, Format.INT8, mtu=mtu))
    bench.send(_wrong(operation, peer, reach, reach + 1), peer.frame(reach - 1, reach))
    half = reach // 2
    operation.feed(peer, (0, half), (half, reach - 1), (reach, reach + 1))
    _end(operation)


for _mtu in _HARDWARE_SPANS:
    CASES.add(f"span-at-mtu-{_mtu}", _hardware_span, _mtu, kind="hardware", section="6.2")


@CASES.case("hardware", "6.2")
def sixteen_frames_out_of_order(bench: Bench) -> None:
    slots = _HARDWARE_SLOTS
    operation, peer = _begin(bench, slots + 2)
    bench.send(*(peer.frame(first, first + 1) for first in range(1, slots + 1)))
    bench.send(_wrong(operation, peer, slots + 1, slots + 2))
    operation.feed(peer, (0, 1), (slots + 1, slots + 2))
    _end(operation)


@CASES.case("hardware", "6.2")
def packet_ids_play_no_part(bench: Bench) -> None:
    operation, peer = _begin(bench)
    for first, number in ((2, 7), (0, 9), (6, 1), (4, 7)):
        bench.send(peer.frame(first, first + 2, packet_id=number))
    _end(operation)


@CASES.case("hardware", "6.3")
def one_whole_vector_before_the_other(bench: Bench) -> None:
    Operation(bench, 4096, Shape(root=1, window=1)).run()
