"""Runs the kernels of each tile, in turn, once each for every iteration of the graph.

Kernels with one `vectorized` function that are ready together run as a gang, in one call. A gang
never makes a member wait where it would not have waited alone: members already hold their
synchronous buffers, and whatever the function awaits is one broadcast, at the same place for all.
"""

import inspect
import traceback
from collections.abc import Hashable
from typing import Any

import numpy as np

from prism.aie.channels import Buffer, BufferReader
from prism.aie.errors import KernelError
from prism.aie.graph import Kernel
from prism.aie.handles import Handle, InputLock
from prism.aie.samples import WORD, Array, as_samples
from prism.aie.scheduler import Process, Scheduler, Wait
from prism.errors import PrismError


class Instance:
    """A kernel with its ports wired."""

    def __init__(self, kernel: Kernel, process: Process) -> None:
        self.kernel = kernel
        self.process = process
        self.declared = {port.label: port.declared for port in kernel.ports}
        self.inputs: dict[str, BufferReader] = {}
        self.outputs: dict[str, Buffer] = {}
        self.handles: dict[str, Handle] = {}
        self.locks: dict[str, InputLock] = {}  # The handles that a gang can share.
        self.parameters: dict[str, Array] = {
            port.label: port.declared.initial.copy()
            for port in kernel.ports
            if port.declared.initial is not None
        }
        self.runs = 0
        self.running = False
        self._signature: Hashable = (
            kernel.function,
            *(
                (port.label, port.declared.dtype, port.declared.size, port.declared.direction)
                for port in kernel.ports
            ),
            *(value.shape for value in self.parameters.values()),
        )

    @property
    def midway(self) -> bool:
        """Whether it has taken input for a run that it has not finished."""
        return self.running and any(handle.used for handle in self.handles.values())

    def gang_key(self, signatures: dict[Hashable, int]) -> Hashable:
        if not isinstance(self._signature, int):  # Interned once, to be cheap to hash.
            self._signature = signatures.setdefault(self._signature, len(signatures))
        if len(self.locks) < len(self.handles):
            return self
        key: list[Hashable] = [self._signature]
        for label, lock in self.locks.items():
            if lock.held:
                return self
            key += (label, lock.reader.buffer, lock.reader.released)
        return tuple(key)


class Gang:
    """Members wait here for the first of them, which makes the call."""

    def __init__(self, leader: Instance) -> None:
        self.members = [leader]
        self.finished = Wait(self)

    def holders(self, writing: bool) -> list[tuple[Process | None, str]]:
        return [(self.members[0].process, "")]


class Cores:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.iterations: float = 0
        self.granted = Wait()
        self._forming: dict[Hashable, Gang] = {}
        self._signatures: dict[Hashable, int] = {}

    def grant(self, iterations: float) -> None:
        self.iterations += iterations
        self.scheduler.wake(self.granted.queue)

    async def run_tile(self, instances: list[Instance]) -> None:
        while True:
            while instances[0].runs >= self.iterations:
                await self.granted
            for instance in instances:
                if len(instances) > 1:
                    instance.process.name = instance.kernel.name
                for reader in instance.inputs.values():
                    while not reader.level:
                        await reader.data
                for buffer in instance.outputs.values():
                    while buffer.blocked():
                        await buffer.space
                if not instance.kernel.vectorized:
                    await _call([instance])
                elif gang := self._forming.get(key := instance.gang_key(self._signatures)):
                    gang.members.append(instance)
                    await gang.finished
                else:
                    gang = self._forming[key] = Gang(instance)
                    await self.scheduler.data_settled
                    del self._forming[key]
                    await _call(gang.members)
                    self.scheduler.wake(gang.finished.queue)


async def _call(members: list[Instance]) -> None:
    """One run of every member, in one call; then releases their synchronous buffers."""
    leader = members[0]
    arguments: dict[str, Any] = dict(leader.handles)
    rows = slice(None) if leader.kernel.vectorized else 0
    for label in leader.inputs:
        blocks = np.array([member.inputs[label].block() for member in members])
        arguments[label] = as_samples(blocks, leader.declared[label].dtype)[rows]
    results = {}
    for label in leader.outputs:
        results[label] = np.zeros((len(members), leader.declared[label].words), WORD)
        arguments[label] = as_samples(results[label], leader.declared[label].dtype)[rows]
    for label in leader.parameters:
        values = np.array([member.parameters[label] for member in members])
        arguments[label] = values[rows, ...]
        for row, member in enumerate(members):
            member.parameters[label] = values[row, ...]
    for label, lock in leader.locks.items():
        lock.reader.lead([member.locks[label].reader for member in members[1:]])
    await _invoke(leader, arguments)
    for label, lock in leader.locks.items():
        lock.reader.dismiss([member.locks[label].reader for member in members[1:]])
        for member in members[1:] if lock.held else ():
            await member.locks[label].acquire()  # A lock may be kept from one run to the next.
    for label, blocks in results.items():
        for member, block in zip(members, blocks.copy(), strict=True):
            member.outputs[label].commit(block)
    for member in members:
        member.runs += 1
        for reader in member.inputs.values():
            reader.release()


async def _invoke(instance: Instance, arguments: dict[str, Any]) -> None:
    kernel = instance.kernel
    for handle in instance.handles.values():
        handle.used = False
    instance.running = True
    try:
        returned = kernel.function(**arguments)
        if returned is not None and inspect.iscoroutine(returned):
            returned = await returned
    except PrismError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = frames[min(1, len(frames) - 1)].filename
        frame = [frame for frame in frames if frame.filename == own][-1]
        raise KernelError(
            f"kernel {kernel} failed in run {instance.runs + 1}, at {frame.filename}, "
            f"line {frame.lineno}: {type(error).__name__}: {error}"
        ) from error
    if returned is not None:
        raise KernelError(
            f"kernel {kernel} returned a value, which goes nowhere; "
            "fill its output buffer instead, as in `out[:] = ...`"
        )
    instance.running = False
