"""The PL kernels that carry packets between host memory and the array.

Each function starts one invocation, which `Emulator.wait` sees through. They block exactly as the
originals do, so one stalled channel holds up everything behind it.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from prism.aie.channels import Stream
from prism.aie.emulator import Emulator
from prism.aie.errors import GraphError, PacketError
from prism.aie.header import ID_MASK, Header
from prism.aie.ids import Tables, check_table
from prism.aie.samples import WORD, Words, as_words


class IdOptions(TypedDict, total=False):
    packet_ids: Tables | None  # The table that the kernel was built with; by default the graph's.
    check: bool  # If false, a stale table sends data astray in silence, as on the board.


def mm2s_mp(emulator: Emulator, channels: Sequence[tuple[ArrayLike, Stream]]) -> None:
    """Streams each array from memory. The channels advance independently."""
    for index, (memory, stream) in enumerate(channels):
        emulator.start(
            f"mm2s_mp.s{index}", partial(stream.write, as_words(memory)), writes=[stream]
        )


def s2mm_mp(emulator: Emulator, streams: Sequence[Stream], words: int) -> Words:
    """Stores `words` words from each stream in a row of the result, which `wait` fills."""
    memory = np.zeros((len(streams), words), WORD)

    async def store(index: int) -> None:
        memory[index], _ = await streams[index].read(words)

    for index, stream in enumerate(streams):
        emulator.start(f"s2mm_mp.s{index}", partial(store, index), reads=[stream])
    return memory


def packet_sender(
    emulator: Emulator,
    source: Stream,
    plios: Sequence[str],
    words: int,
    *,
    rounds: int = 1,
    **options: Unpack[IdOptions],
) -> None:
    """For each round, PLIO and branch: writes the branch's header, then forwards `words` words."""
    streams = [emulator.stream(name, "input") for name in plios]
    tables = _tables(emulator, plios, words, options)

    async def send() -> None:
        for _ in range(rounds):
            for stream, ids in zip(streams, tables, strict=True):
                for id_ in ids:
                    await stream.write(_header(id_))
                    await source.forward(stream, words, mark=True)

    emulator.start("packet_sender", send, reads=[source], writes=streams)


def packet_receiver(
    emulator: Emulator,
    plios: Sequence[str],
    channels: Sequence[Stream],
    words: int,
    *,
    rounds: int = 1,
    **options: Unpack[IdOptions],
) -> None:
    """For each round and PLIO, once a branch: sends a packet's data to its branch's channel.

    It counts words, and checks neither TLAST nor parity. It inverts each PLIO's own table.
    """
    streams = [emulator.stream(name, "output") for name in plios]
    tables = _tables(emulator, plios, words, options)
    for name, ids in zip(plios, tables, strict=True):
        if len(ids) != len(channels):
            raise GraphError(
                f"{name} has {len(ids)} branches, so packet_receiver needs that many channels, "
                f"not {len(channels)}"
            )
    routes = [dict(zip(ids, channels, strict=True)) for ids in tables]

    async def receive() -> None:
        for _ in range(rounds):
            for name, stream, route in zip(plios, streams, routes, strict=True):
                for _ in route:
                    header, _last = await stream.read(1)
                    if (id_ := header.item(0) & ID_MASK) not in route:
                        raise PacketError(
                            f"packet_receiver got ID {id_} from {name}, but its table has "
                            f"{list(route)}; check the table and the packet length, {words} words"
                        )
                    await stream.forward(route[id_], words)

    emulator.start("packet_receiver", receive, reads=streams, writes=channels)


@cache
def _header(id_: int) -> Words:
    return as_words(Header(id_).word)


def _tables(
    emulator: Emulator, plios: Sequence[str], words: int, options: IdOptions
) -> list[Sequence[int]]:
    if words < 1:
        raise GraphError(f"a packet needs at least one data word, not {words}")
    supplied, check = options.get("packet_ids"), options.get("check", True)
    if unknown := set(options) - set(IdOptions.__annotations__):
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    tables = emulator.packet_ids if supplied is None else supplied
    for name in plios:
        if name not in tables or (check and supplied is not None):
            check_table(name, tables, emulator.packet_ids)
    return [tables[name] for name in plios]
