"""What a rank tells the manager about its calls while someone is watching, and only then."""

import hashlib
import json
import time
from collections import deque
from typing import Any

import numpy as np

from prism.exact import Array
from prism.protocol.messages import Message, Reply, Request
from prism.protocol.planner import describe
from prism.protocol.rank import Rank
from prism.protocol.transfer import Call

_WATCH_SECONDS = 3.0
# Hashing gets at most this share of the time, so a busy rank hashes a sample of its results.
_TIME_SHARE = 0.01
_SAVED_UP_SECONDS = 0.5
_LEAST_COST = 50e-6  # for a row's way to the manager
MOST_ROWS = 32


def digest(array: Array) -> str:
    """The first 16 hex digits of the SHA-256 of the values' bytes."""
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()[:16]


class Witness:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._rows: deque[dict[str, Any]] = deque(maxlen=MOST_ROWS)
        self._speaks_for_group = False
        self._watch_until = self._rest_until = 0.0

    def handle(self, message: Message, now: float) -> None:
        """Stands in front of the rank's own `handle`."""
        rank = self._rank
        if not isinstance(message, Request):
            rank.handle(message, now)
            return
        rows = []
        if message.verb == "watch":
            self._speaks_for_group = json.loads(message.argument)
            self._watch_until, rank.on_end = now + _WATCH_SECONDS, self._record
            rows = list(self._rows)
        oldest = next(iter(rank.calls.values()), None)
        answer = {
            "call": oldest and oldest.number,
            "seconds": now - oldest.started if oldest else 0,
            "resent": rank.counts["retransmissions"],
            "drops": rank.drops,
            "operations": rows,
        }
        rank.messages.append(Reply(message.number, json.dumps(answer)))

    def _record(self, call: Call) -> None:
        now, root = time.monotonic(), call.signature.root
        if now > self._watch_until:
            self._rank.on_end = None
            self._rows.clear()
            return
        is_ours = self._speaks_for_group if root is None else root == self._rank.number
        if not is_ours or (now < self._rest_until and not call.error):
            return
        started = time.thread_time()
        self._rows.append(
            {
                "call": call.number,
                "what": describe(call.signature),
                "error": call.error and str(call.error),
                "sha256": None if call.error or call.result is None else digest(call.result),
                "seconds": now - call.started,
                "ended": time.time(),
            }
        )
        cost = time.thread_time() - started + _LEAST_COST
        self._rest_until = max(self._rest_until, now - _SAVED_UP_SECONDS) + cost / _TIME_SHARE
