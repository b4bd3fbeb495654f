"""The calls of one group of ranks, from the manager's side: agreement, keys and their end.

Every rank numbers its calls alike. A key is granted for one call number and one signature a rank,
and a rank uses it only if its own call matches. So a result can arise only from a call on which all
ranks agree, although no rank waits to be told so. Keys are installed in call order up to `horizon`:
for calls that every rank has announced, and beyond those for calls that the forecast expects.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

from prism.errors import InputError, MismatchError
from prism.protocol.forecast import Forecast
from prism.protocol.installer import Installation, Installer
from prism.protocol.machine import NEVER
from prism.protocol.messages import Complete, Fail, Grant, Message, Revoke, Signature
from prism.protocol.planner import Plan, agree, describe
from prism.protocol.sender import RoundTrip
from prism.wire.codes import ControlStatus

_RETRY_PAUSE = 0.01
# From hardware, these never depend on its state.
_FINAL_ANSWERS = (ControlStatus.INVALID, ControlStatus.UNSUPPORTED)
_MOST_HALVINGS = 4.75  # of a part, after losses: 4,096 elements become 256, which is one frame
_REGROWTH = 0.25  # halvings undone by each part that gets through


@dataclass(slots=True)
class Entry:
    """What is known of one call."""

    signatures: dict[int, Signature] = field(default_factory=dict)
    plan: Plan | None = None
    installation: Installation | None = None
    failure: Fail | None = None
    complete: bool = False
    # For a confirmed call: the part in hand, and the recipients that have it.
    first: int = 0
    count: int = 0
    received: set[int] = field(default_factory=set)


class Schedule:
    def __init__(
        self,
        group_id: int,
        ranks: tuple[int, ...],
        installer: Installer,
        make_plan: Callable[[Mapping[int, Signature]], Plan],
        send: Callable[[int, Message], None],
        ended: Callable[[int, Entry], None],
    ) -> None:
        self.entries: dict[int, Entry] = {}
        self.floor = 0  # every call below it has ended at every rank
        self.horizon = 0
        self.deadline = NEVER
        self.obstacle: str | None = None  # the last refusal, for an inquiry
        self._group_id, self._ranks, self._installer = group_id, ranks, installer
        self._send, self._ended = send, ended
        self._plan = lru_cache(512)(lambda given: make_plan(dict(zip(ranks, given, strict=True))))
        self._forecast = Forecast()
        self._news: list[tuple[int, Installation, str | None]] = []
        self._retry_at = 0.0
        self._part_time = RoundTrip()
        self._part_deadline = NEVER
        self._part_granted = 0.0
        self._part_losses = 0  # in a row
        self._part_halvings = 0.0

    def restart(self, call: int, now: float) -> None:
        """Voids every key and all knowledge of calls."""
        for entry in self.entries.values():
            self._abort(entry, now)
        self.entries.clear()
        self.floor = self.horizon = call
        self.forget_plans()

    def forget_plans(self) -> None:
        self._plan.cache_clear()
        self._forecast = Forecast()

    def announce(self, rank: int, call: int, signature: Signature, now: float) -> None:
        entry = self._entry(call)
        if entry is None or entry.failure or entry.complete:
            return
        if entry.plan and entry.plan.signatures[rank] != signature:
            self.revoke(call, now)
        for other, theirs in entry.signatures.items():
            if theirs != signature and not agree(theirs, signature):
                sides = sorted([(other, theirs), (rank, signature)])
                text = ", but ".join(f"rank {who} called {describe(what)}" for who, what in sides)
                self.fail(
                    Fail.of(call, MismatchError(f"ranks disagree on call {call}: {text}")), now
                )
                return
        entry.signatures[rank] = signature

    def revoke(self, call: int, now: float) -> None:
        if call >= self.horizon + self._is_in_parts(self.horizon):
            return
        for number, entry in self.entries.items():
            if number >= call and not entry.complete:
                self._abort(entry, now)
                entry.plan, entry.first = None, 0
        self.horizon = max(call, self.floor)
        self._forecast.forget_from(call)
        self._broadcast(Revoke(call))

    def fail(self, failure: Fail, now: float) -> None:
        entry = self._entry(failure.call)
        if entry and not entry.failure and not entry.complete:
            entry.failure = failure
            self._abort(entry, now)
            self._broadcast(failure)
            self._ended(failure.call, entry)

    def received(self, rank: int, call: int, key: str, now: float) -> None:
        entry = self.entries.get(call)
        if not (
            entry and entry.plan and entry.installation and entry.installation.key.hex() == key
        ):
            return
        entry.received.add(rank)
        if entry.received != entry.plan.recipients:
            return
        if not entry.plan.reliable:
            self._part_time.sample(now - self._part_granted)
            self._part_halvings = max(0, self._part_halvings - _REGROWTH)
            self._part_deadline, self._part_losses = NEVER, 0
        self._installer.release(entry.installation, now)
        entry.installation = None
        entry.first += entry.count
        if entry.first == entry.plan.length:
            self._complete(call, entry, entry.plan)

    def advance_floor(self, floor: int, now: float) -> None:
        """RELEASE follows every rank's word that it is done."""
        if floor <= self.floor:
            return
        for call in sorted(number for number in self.entries if number < floor):
            entry = self.entries.pop(call)
            if entry.installation:
                self._installer.release(entry.installation, now)
                self._ended(call, entry)
        self._forecast.confirm(floor - self.floor)
        self.floor, self.horizon = floor, max(floor, self.horizon)

    def poll(self, now: float, can_install: bool) -> None:
        self._read_news(now)
        if now >= self._part_deadline:
            # Hardware never resends, so a lost frame costs the key.
            self._part_deadline = NEVER
            if self._is_in_parts(self.horizon):
                self._part_losses += 1
                self._part_halvings = min(self._part_halvings + 1, _MOST_HALVINGS)
                self._abort(self.entries[self.horizon], now)
        while can_install and now >= self._retry_at and self._install_next(now):
            self.horizon += 1
        self.deadline = min(self._part_deadline, self._retry_at if now < self._retry_at else NEVER)

    def _entry(self, call: int) -> Entry | None:
        return self.entries.setdefault(call, Entry()) if call >= self.floor else None

    def _is_in_parts(self, call: int) -> bool:
        entry = self.entries.get(call)
        return bool(entry and entry.plan and entry.plan.in_parts and not entry.complete)

    def _install_next(self, now: float) -> bool:
        """Works on the call at the horizon, and tells whether the horizon may pass it."""
        call = self.horizon
        entry = self.entries.get(call) or Entry()
        if entry.failure or entry.complete:
            return True
        if entry.installation:
            return False
        announced = len(entry.signatures) == len(self._ranks)
        try:
            given = (entry.signatures[rank] for rank in self._ranks)
            plan = self._plan(tuple(given)) if announced else self._guess(call, entry)
        except InputError as error:
            self.fail(Fail.of(call, error), now)
            return True
        if plan is None:
            return False
        if not plan.length:
            self._complete(call, entry, plan)
            return True
        part, count = plan.whole, plan.length
        if plan.in_parts:
            # The shorter the part, the likelier that all its frames arrive.
            longest = plan.longest_part >> int(self._part_halvings)
            count = min(max(longest, 1), plan.length - entry.first)
            part = plan.part(entry.first, count)
        if not self._installer.has_room(part, speculative=not announced):
            return False
        self.entries[call] = entry
        entry.plan, entry.count, entry.received = plan, count, set()
        entry.installation = self._installer.install(
            self._group_id, part, partial(self._hear, call), now
        )
        if not plan.in_parts:
            self._forecast.record(call, plan)
        return not plan.in_parts

    def _guess(self, call: int, entry: Entry) -> Plan | None:
        plan = self._forecast.guess()
        if plan is None or call - self.floor >= self._forecast.depth + 1:
            return None
        fits = all(plan.signatures[rank] == given for rank, given in entry.signatures.items())
        return plan if fits else None

    def _hear(self, call: int, installation: Installation, refusal: str | None) -> None:
        self._news.append((call, installation, refusal))

    def _read_news(self, now: float) -> None:
        """Grants the keys that became active, in as few messages as can be."""
        news, self._news = self._news, []
        runs: list[tuple[int, Installation, list[str]]] = []
        for call, installation, refusal in sorted(news, key=lambda item: (not item[2], item[0])):
            entry = self.entries.get(call)
            if entry is None or entry.installation is not installation:
                continue
            self.obstacle = refusal
            if refusal:
                self._retry_at = now + _RETRY_PAUSE
                if (
                    entry.plan
                    and not entry.plan.reliable
                    and installation.refusal in _FINAL_ANSWERS
                ):
                    error = InputError(f"{refusal}: give the profile of the card's own build")
                    self.fail(Fail.of(call, error), now)
                elif self._is_in_parts(call):
                    self._abort(entry, now)
                else:
                    self.revoke(call, now)
                continue
            if entry.plan and not entry.plan.reliable:
                self._part_granted = now
                self._part_deadline = now + self._part_time.backed_off(self._part_losses)
            start, first, keys = runs[-1] if runs else (-1, installation, [])
            if keys and first.part is installation.part and start + len(keys) == call:
                keys.append(installation.key.hex())
            else:
                runs.append((call, installation, [installation.key.hex()]))
        for call, installation, keys in runs:
            for rank, ticket in installation.part.tickets.items():
                self._send(rank, Grant(call, tuple(keys), ticket))

    def _complete(self, call: int, entry: Entry, plan: Plan) -> None:
        entry.plan, entry.complete = plan, True
        self._broadcast(Complete(call, plan.shape, plan.output, plan.kulisch_bits))
        self._ended(call, entry)

    def _abort(self, entry: Entry, now: float) -> None:
        if entry.installation:
            self._installer.abort(entry.installation, now)
            entry.installation = None

    def _broadcast(self, message: Message) -> None:
        for rank in self._ranks:
            self._send(rank, message)
