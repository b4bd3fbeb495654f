"""Guesses a group's next calls from its earlier ones, so that their keys are ready in advance."""

from collections import deque
from weakref import WeakSet

from prism.protocol.planner import Plan

_REMEMBERED = 512
_LONGEST_MATCH = 128
_FIRST_DEPTH, _GREATEST_DEPTH = 2, 96


class Forecast:
    def __init__(self) -> None:
        self.depth = _FIRST_DEPTH  # how many calls ahead to guess; it grows while guesses hold
        self._past: deque[tuple[int, Plan]] = deque(maxlen=_REMEMBERED)
        self._known: WeakSet[Plan] = WeakSet()  # a new plan needs no search
        self._period = 0

    def guess(self) -> Plan | None:
        return self._past[-self._period][1] if self._period else None

    def record(self, call: int, plan: Plan) -> None:
        foreseen = plan is self.guess()
        self._past.append((call, plan))
        if not foreseen:
            is_known = plan in self._known
            self.depth, self._period = _FIRST_DEPTH, self._best_period() if is_known else 0
            self._known.add(plan)

    def confirm(self, calls: int) -> None:
        self.depth = min(self.depth + calls, _GREATEST_DEPTH)

    def forget_from(self, call: int) -> None:
        while self._past and self._past[-1][0] >= call:
            self._past.pop()
        self._period = 0

    def _best_period(self) -> int:
        """The distance back to the place whose past is most like the present's.

        A cycle that has repeated also explains its own first round. Otherwise the end of an earlier
        run of that cycle would always match better, and we would expect this run to end at once.
        """
        plans = [plan for _, plan in reversed(self._past)]
        best = longest = 0
        for period in [period for period, plan in enumerate(plans) if plan is plans[0]][1:]:
            length, most = 0, min(_LONGEST_MATCH, len(plans) - period)
            if longest >= _LONGEST_MATCH:
                break
            while length < most and plans[length] is plans[period + length]:
                length += 1
            if length >= period:
                length += period
            if length > longest:
                best, longest = period, length
        return best
