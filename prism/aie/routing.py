"""The processes that move data between kernels: DMA, broadcast, split and merge."""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from prism.aie.channels import Buffer, BufferReader, Stream
from prism.aie.errors import PacketError
from prism.aie.header import ID_MASK, RESERVED_BITS, Header, has_odd_parity
from prism.aie.samples import WORD
from prism.aie.scheduler import Scheduler, Wait


class HeaderCheck:
    """Rejects malformed headers, or only counts those whose one fault is their parity."""

    def __init__(self, allow_bad_parity: bool) -> None:
        self.allow_bad_parity = allow_bad_parity
        self.parity_errors = 0

    def __call__(self, word: int, place: str, packet: int) -> None:
        if word & RESERVED_BITS:
            raise PacketError(
                f"{place}: packet {packet} starts with {word:#010x}, which has reserved bits set "
                "and is no header; start each packet with a header and end it with TLAST"
            )
        if has_odd_parity(word):
            return
        self.parity_errors += 1
        if not self.allow_bad_parity:
            right = Header.parse(word).word
            raise PacketError(
                f"{place}: the header of packet {packet}, {word:#010x} ({word}), has even parity; "
                f"write {right:#010x} ({right}), or route it anyway with --allow-bad-parity "
                "(allow_bad_parity=True)"
            )


async def fill_buffer(stream: Stream, buffer: Buffer, size: int) -> None:
    """Stream-to-memory DMA on a circuit: it counts words and ignores TLAST."""
    while True:
        while buffer.blocked():
            await buffer.space
        words, _ = await stream.read(size)
        buffer.commit(words)


async def fill_buffer_from_packets(
    stream: Stream, buffer: Buffer, size: int, name: str, check: HeaderCheck | None
) -> None:
    """Stream-to-memory DMA that drops header and TLAST: one packet fills one buffer."""
    for packet in itertools.count(1):
        while buffer.blocked():
            await buffer.space
        words, last = await stream.read(1 + size, until_last=True)
        if check:
            check(words.item(0), name, packet)
        if not last or len(words) <= size:
            raise PacketError(
                f"packet {packet} for {name} has {len(words) - 1 if last else f'more than {size}'} "
                f"data words, and the buffer holds {size}; put TLAST on data word {size}, "
                "or resize the buffer"
            )
        buffer.commit(words[1:])


async def drain_buffer(reader: BufferReader, stream: Stream, header: Header | None) -> None:
    """Memory-to-stream DMA. With a header, it makes a packet of each buffer."""
    head = None if header is None else np.array([header.word], WORD)
    while True:
        while not reader.level:
            await reader.data
        if head is not None:
            stream.push(head, False)
        await stream.write(reader.block(), head is not None)
        reader.release()


async def broadcast(source: Stream, targets: Sequence[Stream]) -> None:
    """Copies a stream, and stalls for every receiver while any one is not ready."""
    while True:
        while not source.level:
            await source.data
        room, fullest = min((target.room(), n) for n, target in enumerate(targets))
        if room <= 0:
            await targets[fullest].space
            continue
        words, last = source.pop(room)
        for target in targets:
            target.push(words, last)


async def split(trunk: Stream, branches: dict[int, Stream], name: str, check: HeaderCheck) -> None:
    for packet in itertools.count(1):
        while not trunk.level:
            await trunk.data
        header = trunk.runs[0][0].item(0)
        check(header, name, packet)
        branch = branches.get(header & ID_MASK)
        if branch is None:
            raise PacketError(
                f"{name}: packet {packet} has ID {header & ID_MASK}, but the branches own "
                f"{list(branches)}; build headers from the graph's packet_ids_c.h"
            )
        await trunk.forward(branch)


async def merge(
    scheduler: Scheduler, branches: Sequence[Stream], trunk: Stream, shuffle: random.Random | None
) -> None:
    """Grants a ready branch until its TLAST: round-robin, or at random with `shuffle`."""
    any_data = Wait(*branches)
    for branch in branches:
        branch.data.queue = any_data.queue
    turn = list(branches)
    while True:
        if shuffle:
            await scheduler.kernels_settled  # Let every branch that can become ready compete.
            shuffle.shuffle(turn)
        for index, branch in enumerate(turn, 1):
            if branch.level:
                turn = turn[index:] + turn[:index]
                await branch.forward(trunk)
                break
        else:
            await any_data


async def ordered_merge(branches: Sequence[Stream], counts: Sequence[int], trunk: Stream) -> None:
    for branch, count in itertools.cycle(zip(branches, counts, strict=True)):
        for _ in range(count):
            await branch.forward(trunk)
