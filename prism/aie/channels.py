"""The two finite channels: word streams with TLAST, and ping-pong buffers under locks."""

import sys
from collections import deque
from typing import NamedTuple

import numpy as np

from prism.aie.samples import MAX_TRAFFIC_WORDS, WORD, Words
from prism.aie.scheduler import Process, Scheduler, Wait

UNLIMITED = sys.maxsize


class Usage(NamedTuple):
    """How full a channel is and was, and how often its writer and its reader had to wait."""

    name: str
    unit: str
    capacity: int
    level: int
    high_water: int
    full_stalls: int
    empty_stalls: int


class Stream:
    """A FIFO of `depth` words, with back-pressure.

    Words move in runs, yet everything blocks where it would if they moved one by one. A writer
    queues its whole run and stays blocked until at most `depth` words are left. A forwarder holds
    nothing itself: it moves only what fits the FIFO, or what the reader has already asked for.
    """

    def __init__(self, scheduler: Scheduler, name: str, depth: int) -> None:
        self.scheduler = scheduler
        self.name = name
        self.depth = depth
        self.writer: Process | None = None
        self.reader: Process | None = None
        self.runs: deque[tuple[Words, bool]] = deque()
        self.level = 0
        self.high_water = 0
        self.data = Wait(self)
        self.space = Wait(self, writing=True)
        # The blocked reader's request: words it has, words it still wants, and where they go.
        self.taken = 0
        self._wanted = 0
        self._onward: Stream | None = None

    @property
    def pending(self) -> bool:
        return bool(self.level or self.taken)

    def room(self) -> int:
        """How long a run is sure to be accepted now."""
        if self.level:
            return self.depth - self.level
        if self._onward is None:
            return self.depth + self._wanted
        onward = self._onward.room()
        return self.depth + (self._wanted if onward > self._wanted else max(0, onward))

    def push(self, words: Words, last: bool) -> None:
        self.runs.append((words, last))
        self.level += len(words)
        if self.data.queue:
            self.scheduler.wake(self.data.queue)
        if self.level - self._wanted > self.high_water:
            self.high_water = self.level - self._wanted

    def pop(self, most: int) -> tuple[Words, bool]:
        """Up to `most` words of the first run."""
        run = words, last = self.runs.popleft()
        if (size := len(words)) > most:
            self.runs.appendleft((words[most:], last))
            run, size = (words[:most], False), most
        self.level -= size
        if self.level <= self.depth and self.space.queue:
            self.scheduler.wake(self.space.queue)
        return run

    async def write(self, words: Words, last: bool = False) -> None:
        """Sends words that nobody will change again, with TLAST on the final one if `last`."""
        if len(words):
            self.push(words, last)
        while self.level > self.depth:
            await self.space

    async def read(self, count: int, until_last: bool = False) -> tuple[Words, bool]:
        """`count` words, or fewer if `until_last`, and whether the final one had TLAST."""
        parts: list[Words] = []
        last = False
        while count and not (last and until_last):
            while not self.level:
                self._wanted = count
                await self.data
                self._wanted = 0
            words, last = self.pop(count)
            if len(words) == count and not parts:
                return words, last
            parts.append(words)
            count -= len(words)
            self.taken += len(words)
        self.taken = 0
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, WORD)]), last

    async def read_some(self) -> tuple[Words, bool]:
        """The next run, however long."""
        while not self.level:
            self._wanted = UNLIMITED
            await self.data
            self._wanted = 0
        return self.pop(UNLIMITED)

    async def forward(self, target: Stream, count: int | None = None, mark: bool = False) -> None:
        """Moves one packet, or else `count` words, with TLAST only on the final one if `mark`."""
        left = UNLIMITED if count is None else count
        patient = True
        while left:
            if not self.level:
                self._wanted, self._onward = left, target
                await self.data
                self._wanted, self._onward = 0, None
                continue
            room = target.room()
            if patient and room < left and room < len(self.runs[0][0]):
                # Once the reader has seen the header it asks for the rest, which moves uncut.
                patient = False
                await self.scheduler.downstream_settled
            elif room <= 0:
                await target.space
                patient = True
            else:
                words, last = self.pop(left if left < room else room)
                left -= len(words)
                patient = True
                target.push(words, last if count is None else mark and not left)
                if last and count is None:
                    return

    def usage(self) -> Usage:
        level, high = min(self.level, self.depth), min(self.high_water, self.depth)
        return Usage(self.name, "words", self.depth, level, high, self.space.count, self.data.count)

    def holders(self, writing: bool) -> list[tuple[Process | None, str]]:
        state = f"{self.name} [{self.usage().level}/{self.depth} words]"
        if self.taken and not writing:
            whole = self.taken + self._wanted
            needs = "but no TLAST" if whole >= MAX_TRAFFIC_WORDS else f"of the {whole} it needs"
            state += f", having {self.taken} words {needs}"
        return [(self.reader if writing else self.writer, state)]


class Buffer:
    """A ring of `copies` blocks with one writer. A broadcast gives it several readers.

    Each reader stands for the buffer in one tile. They all fill together, so one ring holds the
    data, and the writer stalls while any reader has no free block.
    """

    def __init__(self, scheduler: Scheduler, copies: int) -> None:
        self.scheduler = scheduler
        self.copies = copies
        self.writer: Process | None = None
        self.readers: list[BufferReader] = []
        self.blocks: list[Words] = [np.empty(0, WORD)] * copies
        self.written = 0
        self.space = Wait(self, writing=True)

    def blocked(self) -> bool:
        """Whether the writer must wait. It is about to, so this counts a stall."""
        oldest = self.written - self.copies
        blocked = False
        for reader in self.readers:
            if reader.released == oldest:
                reader.full_stalls += 1
                blocked = True
        return blocked

    def commit(self, words: Words) -> None:
        self.blocks[self.written % self.copies] = words
        self.written += 1
        for reader in self.readers:
            if self.written - reader.released > reader.high_water:
                reader.high_water = self.written - reader.released
            if reader.data.queue:
                self.scheduler.wake(reader.data.queue)

    def holders(self, writing: bool) -> list[tuple[Process | None, str]]:
        full = [reader for reader in self.readers if reader.level == self.copies]
        return [(place.reader, place.state()) for place in full]


class BufferReader:
    """One reader's place in a buffer."""

    def __init__(self, buffer: Buffer, name: str, process: Process) -> None:
        self.buffer = buffer
        self.name = name
        self.reader = process
        self.released = 0
        self.high_water = 0
        self.full_stalls = 0
        self.data = Wait(self)
        self._leader: BufferReader | None = None
        buffer.readers.append(self)

    @property
    def level(self) -> int:
        return self.buffer.written - self.released

    @property
    def pending(self) -> bool:
        return (self._leader or self).released < self.buffer.written

    def block(self) -> Words:
        return self.buffer.blocks[self.released % self.buffer.copies]

    def release(self) -> None:
        self.released += 1
        if self.buffer.space.queue:
            self.buffer.scheduler.wake(self.buffer.space.queue)

    def lead(self, followers: list[BufferReader]) -> None:
        """Stands in for readers at the same place, until `dismiss`."""
        for follower in followers:
            follower._leader = self
            follower.full_stalls -= self.full_stalls
            follower.data.count -= self.data.count
        self.buffer.readers = [reader for reader in self.buffer.readers if not reader._leader]

    def dismiss(self, followers: list[BufferReader]) -> None:
        for follower in followers:
            follower._leader = None
            follower.released = self.released
            follower.high_water = max(follower.high_water, self.high_water)
            follower.full_stalls += self.full_stalls
            follower.data.count += self.data.count
        self.buffer.readers += followers

    def usage(self) -> Usage:
        level, high, full, empty = self.level, self.high_water, self.full_stalls, self.data.count
        if leader := self._leader:
            level, high = leader.level, max(high, leader.high_water)
            full, empty = full + leader.full_stalls, empty + leader.data.count
        return Usage(self.name, "buffers", self.buffer.copies, level, high, full, empty)

    def state(self) -> str:
        return f"{self.name} [{self.level}/{self.buffer.copies} buffers]"

    def holders(self, writing: bool) -> list[tuple[Process | None, str]]:
        return [(self.buffer.writer, self.state())]
