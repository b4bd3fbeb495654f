"""Judges a played scenario from outside: right bits, an end to every call, and no state left."""

from collections import defaultdict
from itertools import product

import numpy as np

from prism.errors import PrismError
from tests.oracle import TYPES, element, rounded, true_sums
from tests.simulation.scenario import Play


def check_seed(seed, capture=None):
    try:
        outcome = Play(seed, capture).run()
        check_results(outcome)
        check_progress(outcome)
        check_nothing_is_left(outcome.simulation)
    except Exception as error:
        error.add_note(
            f"seed {seed}; replay it with: python -m tests.simulation {seed} --pcap FILE"
        )
        raise


def check_results(outcome):
    by_number = defaultdict(lambda: [[] for _ in range(outcome.ranks)])
    for attempt in outcome.attempts:
        by_number[attempt.request.call.number][attempt.rank].append(attempt)
    for number, by_rank in by_number.items():
        results = [a for each in by_rank for a in each if a.request.call.result is not None]
        if not results:
            continue
        # A restarted rank may have made a call of this number in each of its lives.
        agreed = [
            each for each in product(*by_rank) if len({_length(a) for a in each} - {None}) == 1
        ]
        sums = [true_sums([term for a in each for term in a.terms]) for each in agreed]
        verdicts = {}
        for attempt in results:
            result = attempt.request.result()
            key = result.dtype, result.tobytes()
            if key not in verdicts:
                verdicts[key] = any(_holds(result, attempt.kind.output, each) for each in sums)
            assert verdicts[key], f"wrong result of call {number} at rank {attempt.rank}"


def _length(attempt):
    return attempt.kind.length if attempt.terms else None


def _holds(result, output, sums):
    if result.dtype == np.uint8:
        bits = 8 * (result.shape[-1] - 1)
        return output not in TYPES and result.tobytes() == b"".join(element(s, bits) for s in sums)
    if output == "AUTO":
        return [element(s, 320) for s in true_sums([result])] == [element(s, 320) for s in sums]
    expected = np.array([rounded(each, TYPES[output]) for each in sums]).astype(TYPES[output])
    return result.dtype == expected.dtype and result.tobytes() == expected.tobytes()


def check_progress(outcome):
    assert outcome.finished, "some calls never ended"
    for attempt in outcome.attempts:
        call = attempt.request.call
        assert attempt.ended_at <= call.started + attempt.timeout + 1e-9, (
            "a call outlived its timeout"
        )
        assert call.error is None or isinstance(call.error, PrismError)
        if not attempt.may_fail:
            assert call.error is None, f"call {call.number} failed with no excuse: {call.error}"
        if call.ended and not call.error:
            assert (call.result is not None) == (attempt.kind.root in (None, attempt.rank))
        if "timed out after 20" in str(call.error):
            raise AssertionError(f"call {call.number} hung long after faults stopped: {call.error}")


def check_nothing_is_left(simulation):
    for name in simulation.spec.switches:
        switch = simulation.switch(name)
        assert not (switch.contexts or switch.reserved_bytes), f"state is left in switch {name}"
    if simulation.processes["manager"].alive:
        manager = simulation.manager
        assert not (manager.groups or manager.installer.installations), (
            "state is left in the manager"
        )
