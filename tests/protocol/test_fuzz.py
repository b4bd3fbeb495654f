import random

from tests.protocol.fuzz import one_input, seed_inputs


def test_damaged_conversations_raise_nothing_and_get_only_valid_frames():
    rng = random.Random(0)
    for blob in list(seed_inputs()) * 30:
        damaged = bytearray(blob)
        for _ in range(rng.randrange(4)):
            damaged[rng.randrange(len(blob))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        one_input(bytes(damaged))
