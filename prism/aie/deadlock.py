"""Explains why nothing can move: who waits for whom, and how full the channels between them are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prism.aie.channels import Usage
from prism.aie.scheduler import Process

_MOST_LISTED = 6


class _Edge(NamedTuple):
    waiter: Process
    holder: Process | None
    writing: bool
    state: str

    def __str__(self) -> str:
        if not self.state and self.holder:
            return f"{self.waiter.name} runs in step with {self.holder.name}"
        verb, role = ("write", "read") if self.writing else ("read", "written")
        by = self.holder.name if self.holder else "nothing"
        return f"{self.waiter.name} waits to {verb} {self.state}, {role} by {by}"

    @property
    def ends(self) -> bool:
        """Whether the holder is absent, or has done all that it was asked to."""
        holder = self.holder
        return holder is None or holder.done or not (holder.wait and holder.wait.channels)


def _edges(process: Process) -> Iterator[_Edge]:
    if process.wait and not process.done:
        for channel in process.wait.channels:
            for holder, state in channel.holders(process.wait.writing):
                yield _Edge(process, holder, process.wait.writing, state)


def _find_cycle(starts: Sequence[Process]) -> list[_Edge]:
    seen: set[Process] = set()
    for start in starts:
        path: list[_Edge] = []
        depths = {start: 0}
        stack = [] if start in seen else [_edges(start)]
        seen.add(start)
        while stack:
            edge = next(stack[-1], None)
            if edge is None:
                stack.pop()
                depths.popitem()
                del path[-1:]
            elif edge.holder in depths:
                return [*path[depths[edge.holder] :], edge]
            elif edge.holder and edge.holder not in seen:
                seen.add(edge.holder)
                path.append(edge)
                depths[edge.holder] = len(path)
                stack.append(_edges(edge.holder))
    return []


def _find_chain(start: Process) -> list[_Edge]:
    """The shortest way from `start` to a dead end; to a blocked output if there is one."""
    paths: list[list[_Edge]] = [[edge] for edge in _edges(start)]
    seen: set[Process | None] = {start}
    for path in paths:
        holder = path[-1].holder
        if holder and holder not in seen:
            seen.add(holder)
            paths += [[*path, edge] for edge in _edges(holder)]
    chains = [path for path in paths if path[-1].ends]
    return min(chains, key=lambda chain: not chain[-1].writing, default=[])


def _cycle_advice(cycle: list[_Edge]) -> str:
    if not any(edge.writing for edge in cycle):
        return (
            "Each waits for data from the next. Make one of them write before it reads, "
            "through an asynchronous buffer or a stream."
        )
    return (
        "A full channel holds back data that its own reader needs first. Send and acquire in the "
        "same order, match the rates, or add room with connect(..., fifo_depth=words)."
    )


def _chain_advice(end: _Edge) -> str:
    if end.holder is None:
        cause = "Nothing is attached to that stream."
    elif end.holder.done:
        cause = f"Nothing more {'goes to' if end.writing else 'comes from'} {end.holder.name}."
    else:
        return (
            f"{end.holder.name} has run all its iterations, so the rates are unequal. "
            "Match the buffer sizes and acquire counts, or run more iterations."
        )
    if end.writing:
        return f"{cause} The output is blocked: read more from it, or run fewer iterations."
    return f"{cause} The input is short: supply more data, or run fewer iterations."


def report(stuck: Sequence[Process], usage: Sequence[Usage]) -> str:
    """The report on processes that should have finished, the most telling first."""
    if edges := _find_cycle(stuck):
        title, advice = "these wait for each other in a cycle", _cycle_advice(edges)
    else:
        chains = [_find_chain(process) for process in stuck[:_MOST_LISTED]]
        edges = max(chains, key=lambda chain: (bool(chain) and chain[-1].writing, len(chain)))
        title = "this chain of waits has a dead end"
        advice = _chain_advice(edges[-1]) if edges else "Data is left over: run more iterations."
    lines = [f"deadlock: {title}", *(f"  {edge}" for edge in edges), advice]
    filled = [f"{row.name} [{row.level}/{row.capacity} {row.unit}]" for row in usage if row.level]
    lines += _listing("Unfinished", list(dict.fromkeys(process.name for process in stuck)))
    lines += _listing("Holding data", filled)
    return "\n".join(lines)


def _listing(title: str, items: list[str]) -> list[str]:
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return [f"{title}: {', '.join(items[:_MOST_LISTED])}{more}"] if items else []
