"""Checks one whole operation: its life cycle, its streams and its sums."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prism.capture.findings import UNCHECKED, Findings
from prism.capture.lifecycle import follow
from prism.capture.names import counted, key_text, mac_text
from prism.capture.operations import EITHER, Answers, Operation, Stream
from prism.capture.runs import Assumptions
from prism.capture.streams import StreamReader
from prism.capture.sums import Arithmetic, Blocks, blocks_of
from prism.capture.topology import Flow, topology_of
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import Accumulator, Format
from prism.wire.codes import Collective, Command, Opcode
from prism.wire.train import Route

_QUERIES = {Command.CAPS_QUERY, Command.CAPS_RESPONSE, Command.ACK}


class Examination:
    """Made with the frames bound to their streams. `run` then reads the streams, once."""

    def __init__(self, operation: Operation, assumed: Assumptions, findings: Findings) -> None:
        self.operation, self._findings = operation, findings
        self.key = findings.key = key_text(operation.key)
        self._before = findings.faults, findings.unchecked
        self.life = life = follow(operation, findings)
        self.topology = topology = topology_of(tuple((m, s.body) for m, s in life.stages.items()))
        self.streams: defaultdict[Route, list[Stream]] = defaultdict(list)
        self.answers: defaultdict[Route, list[Answers]] = defaultdict(list)
        self.outcome, self.verdict, self.checked = "", "", 0
        for node, flaw in topology.flaws:
            findings.add(life.stages[node].mark.number, "TREE", flaw)
        for route, stream in operation.streams.items():
            if bound := self._bind(route, stream.start.number, stream.frames):
                self.streams[bound].append(stream)
                self._check_committed(bound, stream)
        for route, answers in operation.answers.items():
            if bound := self._bind(route, answers.number, answers.frames):
                self.answers[bound].append(answers)
        if topology.record:
            assumed = Assumptions(topology.record.kulisch_bits, assumed.mtu)
        routes = {**topology.flows, **self.streams} if self.streams or self.answers else {}
        self.readers = {
            route: StreamReader(
                self.streams.get(route, []),
                *(operation.spool, topology.flows.get(route) or Flow(), assumed, findings),
            )
            for route in routes
        }

    @property
    def is_query(self) -> bool:
        """Whether the key serves only to ask for capabilities."""
        return self.life.commands <= _QUERIES and not (self.operation.streams or self.answers)

    @property
    def was_aborted(self) -> bool:
        return Command.ABORT in self.life.commands

    def faulty_frames(self) -> list[int]:
        listed = self._findings.listed() if self.verdict == "fail" else []
        return [each.frame for each in listed if each.frame and each.rule != UNCHECKED]

    def _bind(self, route: Route, number: int, frames: int) -> Route | None:
        """The stream that frames belong to, unless they break V21 to V23."""
        if bound := self.topology.aliases.get(route):
            return bound
        error = self.topology.objection(route)
        refusal = self.life.refusals.get(route.destination_mac)
        if refusal:
            rule, message = "V21", f"the node answered this key's STAGE with {refusal}"
        elif error:
            rule, message = error.rule, error.detail
        else:
            return route
        if route.opcode == EITHER:
            rule, message = "V22", "PROGRESS does not mirror the MACs and endpoints of any stream"
        others = f" (and {counted(frames - 1, 'later frame')})" if frames > 1 else ""
        self._findings.add(number, rule, message + others)
        return None

    def _check_committed(self, route: Route, stream: Stream) -> None:
        for node in route[:2]:
            if node not in self.life.stages:
                continue
            if node not in self.life.commits:
                message = f"{mac_text(node)} has accepted no COMMIT for this key"
            elif (commit := self.life.commits[node]) and stream.start.precedes(commit):
                message = f"the frame comes before the COMMIT in frame {commit.number}"
            else:
                continue
            self._findings.add(stream.start.number, "V21", message)

    def blocks(self) -> Iterator[Blocks]:
        ends = [stream.end for streams in self.streams.values() for stream in streams]
        end = max(ends, default=0)
        if len(self.readers) == len(self.topology.flows) and not self.topology.flaws:
            end = self.topology.record.element_count if self.topology.record else end
        return blocks_of(self.readers, end)

    def run(self) -> None:
        topology, findings = self.topology, self._findings
        unbound = [route for route in (*self.streams, *self.answers) if route not in topology.flows]
        junctions = topology.junctions + (topology.guess_junctions(self.streams) if unbound else [])
        arithmetic = Arithmetic(findings)
        if self.readers:
            with DefaultEnvironment():
                for blocks in self.blocks():
                    for junction in junctions:
                        arithmetic.check(junction, blocks)
        self.checked, self.outcome = arithmetic.checked, self._outcome()
        for route, all_answers in self.answers.items():
            for answers in all_answers if route in self.readers else ():
                self.readers[route].check_answers(answers, self.outcome != "incomplete")
        if unbound:
            self._report_missing_stage(unbound[0], arithmetic)
        elif self.outcome == "incomplete":
            self._report_gaps()
        elif arithmetic.without_inputs:
            number, element = arithmetic.without_inputs
            message = f"the inputs of element {element} are not all in the capture"
            findings.add(number, UNCHECKED, message)
        elif self.outcome == "completed" and not any(each.partial is None for each in junctions):
            message = "the STAGE of the tree's root is not in the capture, so RESULT is unchecked"
            findings.add(self.operation.start.number, UNCHECKED, message)
        faults, unchecked = findings.faults > self._before[0], findings.unchecked > self._before[1]
        self.verdict = verdict(faults, unchecked)
        findings.key = None

    def _outcome(self) -> str:
        record, readers, commands = self.topology.record, self.readers.values(), self.life.commands
        if any(reader.void for reader in readers):
            return "void"
        if readers and record and all(each.covered == record.element_count for each in readers):
            return "completed"
        if self.life.refusals and not self.streams:
            return "refused"
        if self.was_aborted and (self.streams or self.answers):
            return "aborted"
        used = self.streams or self.answers or (record and Command.COMPLETE in commands)
        return "incomplete" if used else "unused"

    def _report_missing_stage(self, route: Route, arithmetic: Arithmetic) -> None:
        streams = self.streams.get(route)
        number = streams[0].start.number if streams else self.answers[route][0].number
        message = "the STAGE for this stream is not in the capture, so V21 to V25 are unchecked"
        if arithmetic.checked and not arithmetic.doubted:
            message += "; the sums were recomputed from the streams alone"
        self._findings.add(number, UNCHECKED, message)

    def _report_gaps(self) -> None:
        record = self.topology.record
        length = record.element_count if record else 0
        short = {route: each for route, each in self.readers.items() if each.covered < length}
        if any(reader.spoilt for reader in short.values()):
            return
        message = "COMPLETE is in the capture, but no DATA"
        if short:
            route, reader = min(short.items(), key=lambda item: item[0].opcode)
            first, end = reader.gap or (reader.reach, length)
            sender, receiver = self.topology.link_name(route)
            message = (
                f"{Opcode(route.opcode).name} from {sender} to {receiver} lacks elements "
                f"{first} to {end - 1}, and there is no ABORT"
            )
            if len(short) > 1:
                message += f"; the capture lacks part of {counted(len(short) - 1, 'more stream')}"
        self._findings.add(self.operation.last_number, UNCHECKED, message)

    def summary(self) -> dict[str, Any]:
        """Plain data, as `prism verify --json` prints it."""
        operation, record = self.operation, self.topology.record
        controls = operation.controls.values()
        frames = dict.fromkeys(Opcode.__members__, 0)
        sizes = frames.copy()
        frames["CONTROL"] = sum([each.count for each in controls])
        sizes["CONTROL"] = sum([each.count * each.size for each in controls])
        links = []
        for route, reader in self.readers.items():
            streams, answers = self.streams.get(route, ()), self.answers.get(route, ())
            sender, receiver = self.topology.link_name(route)
            link: dict[str, Any] = {
                "from": sender,
                "to": receiver,
                "class": "DATA" if route.opcode == Opcode.DATA else "RESULT",
                "frames": sum([each.frames for each in streams]),
                "bytes": sum([each.bytes for each in streams]),
                "retransmissions": reader.repeats,
                "progress_frames": sum([each.frames for each in answers]),
                "progress_bytes": sum([each.bytes for each in answers]),
            }
            links.append(link)
            frames[link["class"]] += link["frames"]
            sizes[link["class"]] += link["bytes"]
        frames["PROGRESS"] = sum([each.frames for each in operation.answers.values()])
        sizes["PROGRESS"] = sum([each.bytes for each in operation.answers.values()])
        seconds = self._stream_seconds()
        inputs = [
            self.readers[route].value_bytes for route in self.topology.sources if self.readers
        ]
        has_goodput = self.outcome == "completed" and seconds > 0
        return {
            "key": self.key,
            "outcome": self.outcome,
            "verdict": self.verdict,
            "first_frame": operation.start.number,
            "last_frame": operation.last_number,
            "tree": self.topology.text or None,
            "parameters": record
            and {
                "collective": Collective(record.collective).name,
                "elements": record.element_count,
                "accumulator": Accumulator(record.accumulator).name,
                "partial_policy": Format(record.partial_policy).name,
                "output_policy": Format(record.output_policy).name,
                "kulisch_bits": record.kulisch_bits,
                "mtu": record.mtu,
            },
            "refusals": {mac_text(node): why for node, why in self.life.refusals.items()},
            "frames": frames,
            "bytes": sizes,
            "links": links,
            "retransmissions": sum([link["retransmissions"] for link in links]),
            "values_checked": self.checked,
            "seconds": seconds,
            "goodput_bits_per_second": 8 * sum(inputs) / seconds if has_goodput else None,
        }

    def _stream_seconds(self) -> float:
        """From the first DATA to the last new DATA or RESULT."""
        starts = [stream.start.time for stream in self.operation.streams.values()]
        ends = [reader.last_time for reader in self.readers.values()]
        return max(0, max(ends, default=0) - min(starts)) / 1e9 if starts else 0.0


def verdict(faults: object, unchecked: object) -> str:
    return "fail" if faults else "inconclusive" if unchecked else "pass"
