"""Section 7 of the fabric's rules, written out wavelet by wavelet with plain Python objects."""

from collections import defaultdict, deque

MOVE = {"R": (1, 0), "L": (-1, 0), "U": (0, 1), "D": (0, -1)}
BACK = {"R": "L", "L": "R", "U": "D", "D": "U"}
SWAPS = {">": "", "H": "LR", "V": "UD", "X": "LRUDC"}
NOTHING = ("nop", True)


class Router:
    """One color of one router. A wavelet is an integer, or a tuple of (command, no_ce) pairs."""

    def __init__(self, rule):
        self.rule = rule
        self.fifo = deque()
        self.input = self.output = rule.start if rule else 0
        self.closed = not rule or rule.tip

    def moved(self, position, command):
        last = len(self.rule.positions) - 1
        if command == "reset" or (command == "advance" and position == last and self.rule.ring):
            return 0
        return min(position + 1, last) if command == "advance" else position

    def pops(self, command):
        turning = self.rule.ring or self.output != len(self.rule.positions) - 1
        commands = {"": (), "all": (), "adv": ("advance",), "advnop": ("advance", "nop")}
        return self.rule.pop == "all" or (turning and command in commands[self.rule.pop])


class Oracle:
    """Every core sends from its lists, one for each color, and reads whatever comes."""

    def __init__(self, layout, sends):
        self.chip = layout.profile
        x, y, width, height = layout.box
        self.pes = [(x + i, y + j) for j in range(height) for i in range(width)]
        self.colors = sorted({c ^ b for c in layout.numbers.values() for b in (0, 1)})
        self.routers = {(p, c): Router(layout.rule(p, c)) for p in self.pes for c in self.colors}
        self.sends = {pe: [(c, deque(words)) for c, words in sends.get(pe, [])] for pe in self.pes}
        self.outboxes, self.inboxes = defaultdict(deque), defaultdict(deque)
        self.pointers = defaultdict(int)
        self.reads = defaultdict(list)
        self.hops = self.cycles = 0

    def acceptors(self, pe, color, port):
        """The readers, if they all can take the wavelet."""
        own, partner = self.routers[pe, color], self.routers[pe, color ^ 1]
        found = [own] if not (own.rule and port in SWAPS[own.rule.operator]) else []
        found += [partner] if partner.rule and port in SWAPS[partner.rule.operator] else []
        able = all(
            not r.closed
            and r.rule.positions[r.input].source == port
            and len(r.fifo) < self.chip.router_queue
            for r in found
        )
        return found if able else []

    def in_turn(self, arbiter, turns):
        pointer = self.pointers[arbiter]
        return [t for t in turns if t >= pointer] + [t for t in turns if t < pointer]

    def enter(self, readers, word, flip, ready):
        for router in readers:
            router.fifo.append((word, ready))
            command = word[0][0] if isinstance(word, tuple) else "nop"
            router.input = router.moved(router.input, "advance" if flip else command)
            router.closed |= command == "teardown"

    def route(self, pe, now):
        used, first = set(), True
        for color in self.in_turn((pe, "router"), self.colors):
            router = self.routers[pe, color]
            if not router.fifo or router.fifo[0][1] > now:
                continue
            word = router.fifo[0][0]
            ports = set(router.rule.positions[router.output].destinations)
            if isinstance(word, tuple) and word[0][1]:
                ports.discard("C")
            readers = [
                self.acceptors((pe[0] + MOVE[p][0], pe[1] + MOVE[p][1]), color, BACK[p])
                for p in ports - {"C"}
            ]
            full = "C" in ports and len(self.inboxes[pe, color]) == self.chip.core_queue
            if used & ports or full or not all(readers):
                continue
            used |= ports
            if first:
                self.pointers[pe, "router"], first = color + 1, False
            yield self.leave, pe, color, "C" in ports, readers

    def leave(self, now, pe, color, to_core, readers):
        router = self.routers[pe, color]
        word = onward = router.fifo.popleft()[0]
        if isinstance(word, tuple):
            onward = (*word[1:], NOTHING) if router.pops(word[0][0]) else word
            router.output = router.moved(router.output, word[0][0])
        if to_core:
            self.inboxes[pe, color].append((word, now + self.chip.ramp_latency))
        for group in readers:
            self.hops += 1
            self.enter(group, onward, False, now + self.chip.hop_latency)

    def core(self, pe, now):
        for color in self.in_turn((pe, "ramp"), self.colors):
            outbox = self.outboxes[pe, color]
            if outbox and outbox[0][2] <= now and (readers := self.acceptors(pe, color, "C")):
                self.pointers[pe, "ramp"] = color + 1
                yield self.climb, outbox, readers
                break
        for color in self.in_turn((pe, "read"), self.colors):
            if self.inboxes[pe, color] and self.inboxes[pe, color][0][1] <= now:
                self.pointers[pe, "read"] = color + 1
                yield self.read, pe, color
                break
        for turn in self.in_turn((pe, "write"), range(len(self.sends[pe]))):
            color, words = self.sends[pe][turn]
            if words and len(self.outboxes[pe, color]) < self.chip.core_queue:
                self.pointers[pe, "write"] = turn + 1
                yield self.write, self.outboxes[pe, color], words
                break

    def climb(self, now, outbox, readers):
        self.enter(readers, *outbox.popleft()[:2], now + 1)

    def read(self, now, pe, color):
        self.reads[pe, color].append((now, self.inboxes[pe, color].popleft()[0]))

    def write(self, now, outbox, words):
        outbox.append((*words.popleft(), now + self.chip.ramp_latency))

    def run(self, most_cycles):
        """Returns "done", "stalled" or "endless"."""
        for now in range(most_cycles):
            moves = [m for pe in self.pes for m in (*self.route(pe, now), *self.core(pe, now))]
            for action, *arguments in moves:
                action(now, *arguments)
            if moves:
                self.cycles = now + 1
            elif now > self.cycles + 5:
                fifos = (router.fifo for router in self.routers.values())
                return "stalled" if any([*fifos, *self.outboxes.values()]) else "done"
        return "endless"
