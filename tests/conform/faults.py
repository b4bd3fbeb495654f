"""Switches of ours with one fault planted: in the adder, or between the switch and its link."""

import numpy as np

from prism.backends import create_backend
from prism.capture.target import SimulatedTarget, lone_switch
from prism.cluster.spec import SwitchSpec
from prism.exact import Sum
from prism.wire.codes import MANAGER_MAC, NODE_MAC, mac_bytes

MANAGER = mac_bytes(MANAGER_MAC)
CONTROL, DATA, RESULT, PROGRESS = 1, 2, 3, 4
STAGE, RELEASE, ACK = 1, 4, 5


def put(frame, offset, data):
    return frame[:offset] + data + frame[offset + len(data) :]


def is_control(frame, command):
    return frame[15] == CONTROL and frame[42] == command


def fp32_values(frame, opcode):
    """The values of a frame that has one FP32 group and nothing else."""
    if frame[15] != opcode or frame[48] != 1 or frame[56] != 4 or len(frame) % 4:
        return None
    return np.frombuffer(frame, "<f4", offset=60)


class Faulty(SimulatedTarget):
    profile = "u280"

    def __init__(self):
        spec = SwitchSpec(mac_bytes(NODE_MAC), profile=self.profile)
        super().__init__(lone_switch("sim", spec, MANAGER)(None))
        exact = create_backend("numpy").add
        self.switch.backend.add = lambda children: self.add(children, exact)

    def send(self, frames):
        super().send([each for frame in frames if (each := self.inbound(frame))])

    def receive(self, timeout):
        return self.batch([each for f in super().receive(timeout) if (each := self.outbound(f))])

    def add(self, children, exact):
        return exact(children)

    def inbound(self, frame):
        return frame

    def outbound(self, frame):
        return frame

    def batch(self, frames):
        return frames


class RoundsToFloat32First(Faulty):
    caught_by = "number.fp16-double-rounding"

    def add(self, children, exact):
        rounded = np.empty(len(children[0]), np.float32)
        exact(children).round(rounded)
        return Sum([rounded])


class AddsInFloat64(Faulty):
    profile, caught_by = "fpga", "number.fp32-double-rounding-of-three"

    def add(self, children, exact):
        with np.errstate(all="ignore"):
            total = np.sum([child.astype(np.float64) for child in children], axis=0)
            return Sum([total.astype(np.float32)])


class FlushesSubnormalTerms(Faulty):
    caught_by = "number.fp32-subnormal-terms"

    def add(self, children, exact):
        with np.errstate(all="ignore"):
            return exact([np.where(abs(child) < 2.0**-126, child * 0, child) for child in children])


class FlushesSubnormalSums(Faulty):
    caught_by = "number.fp32-subnormal-sums"

    def outbound(self, frame):
        if (values := fp32_values(frame, RESULT)) is None:
            return frame
        bits = values.view("<u4")
        return put(frame, 60, np.where(bits & 0x7F80_0000, bits, bits & 0x8000_0000).tobytes())


class StartsFromPositiveZero(Faulty):
    caught_by = "number.bf16-zeros"

    def add(self, children, exact):
        return exact([*children, np.zeros_like(children[0])])


class KeepsANanPayload(Faulty):
    caught_by = "number.fp32-nans"

    def outbound(self, frame):
        return frame.replace(bytes.fromhex("0000c07f"), bytes.fromhex("0100c07f"))


class ClampsInt8(Faulty):
    caught_by = "number.int8-refuses-128"

    def add(self, children, exact):
        if children[0].dtype != np.int8:
            return exact(children)
        return Sum([np.sum(children, axis=0).clip(-128, 127).astype(np.int8)])


class CountsADuplicateTwice(Faulty):
    caught_by = "window.duplicate-committed"

    def __init__(self):
        super().__init__()
        self.seen, self.extra = set(), {}

    def inbound(self, frame):
        if frame in self.seen and (values := fp32_values(frame, DATA)) is not None:
            first = int.from_bytes(frame[42:46])
            extra = self.extra.setdefault(frame[16:34], np.zeros(4096, np.float32))
            extra[first : first + len(values)] += values
        self.seen.add(frame)
        return frame

    def outbound(self, frame):
        if frame[16:34] not in self.extra or (values := fp32_values(frame, RESULT)) is None:
            return frame
        extra = self.extra[frame[16:34]][int.from_bytes(frame[42:46]) :][: len(values)]
        return put(frame, 60, (values + extra).tobytes())


class SoftwareCountsADuplicateTwice(CountsADuplicateTwice):
    profile, caught_by = "software", "window.duplicate-pending"


class IgnoresTheMinorVersion(Faulty):
    caught_by = "validity.V1-data-version"

    def inbound(self, frame):
        return put(frame, 14, bytes([frame[14] & 0xF0]))


class IgnoresReservedBytes(Faulty):
    profile, caught_by = "software", "validity.V4-data-reserved"

    def inbound(self, frame):
        return put(frame, 54, bytes(2)) if frame[15] == DATA else frame


class TrustsAnyManager(Faulty):
    caught_by = "validity.V8-untrusted-manager"

    def inbound(self, frame):
        return put(frame, 6, MANAGER) if frame[15] == CONTROL else frame


class TakesInvalidProgress(Faulty):
    profile, caught_by = "software", "validity.V26-status-5"

    def inbound(self, frame):
        return put(frame, 54, b"\0") if frame[15] == PROGRESS else frame


class AdmitsANarrowWidth(Faulty):
    caught_by = "admission.width-too-small"

    def inbound(self, frame):
        narrow = is_control(frame, STAGE) and frame[68:70] == (278).to_bytes(2)
        return put(frame, 68, (279).to_bytes(2)) if narrow else frame


class SendsTheFpgasBindingStatus(Faulty):
    profile, caught_by = "software", "admission.rank-id-twice"

    def outbound(self, frame):
        return put(frame, 43, b"\4") if is_control(frame, ACK) and frame[43] == 7 else frame


class ReleasesAtAnyTime(Faulty):
    caught_by = "state.release-with-a-rank-missing"

    def inbound(self, frame):
        return put(frame, 42, b"\6") if is_control(frame, RELEASE) else frame


class ForgetsGenerations(Faulty):
    profile, caught_by = "software", "state.stage-older"

    def inbound(self, frame):
        self.switch._generations.clear()
        return frame


class ServesRecipientsInTurns(Faulty):
    caught_by = "result.recipients-in-binding-order"

    def batch(self, frames):
        return sorted(frames, key=lambda frame: frame[42:46] * (frame[15] == RESULT))


class HidesHoles(Faulty):
    profile, caught_by = "software", "window.watermark-and-holes"

    def outbound(self, frame):
        return put(frame[:60], 56, bytes(2)) if frame[15] == PROGRESS else frame


class OmitsLast(Faulty):
    caught_by = "result.one-element"

    def outbound(self, frame):
        return put(frame, 49, b"\0") if frame[15] == RESULT else frame


class PadsWithRubbish(Faulty):
    caught_by = "state.commit-unknown"

    def outbound(self, frame):
        return put(frame, 59, b"\xaa") if is_control(frame, ACK) and frame[43] else frame


FAULTS = [each for each in list(globals().values()) if hasattr(each, "caught_by")]
