import math
import select
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from prism.capture.reader import Capture
from prism.capture.replay import Options, Replay
from prism.capture.replay_rewrite import Rewriter
from prism.cluster.spec import ClusterSpec
from prism.cluster.stepping import step
from prism.errors import InputError, LinkError
from prism.links import open_link
from prism.links.faults import NO_FAULTS, Faults
from prism.wire.layout import KEY
from tests.capture.helpers import (
    REFERENCES,
    SAMPLES,
    crafted,
    frames_in,
    operation,
    reference,
    save,
    verified,
)
from tests.namespaces import Network
from tests.support import prism


def replayed(path, **options):
    replay = Replay(path, Options(**{"speed": math.inf, "timeout": 60, **options}))
    replay.done = list(replay.operations())
    return replay


@contextmanager
def live_switch(name="root", tree="1", kind="udp", listen="127.0.0.1:0", faults=NO_FAULTS, **spec):
    """A switch that stays up, in a thread."""
    cluster = ClusterSpec.uniform(tree, kind, faults=faults, **spec)
    with closing(open_link(kind, listen)) as link:
        switch, tap, stop = cluster.create_switch(name, link), cluster.create_tap(name), []

        def serve():
            while not stop:
                select.select([link], [], [], 0.002)
                step(
                    switch,
                    tap if faults != NO_FAULTS else None,
                    link.receive(),
                    link.send,
                    time.monotonic(),
                )

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield switch, link.address
        finally:
            stop.append(True)
            thread.join()


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_captures_give_the_same_values(tmp_path, name):
    path, facts = reference(name)
    replay = replayed(path, capture=tmp_path / "again.pcap")
    assert verified(tmp_path / "again.pcap").verdict == "pass"
    if facts["outcome"] == "completed":
        assert replay.compared == facts["parameters"]["element_count"] * len(facts["recipients"])
        is_exact = facts["parameters"]["accumulator"] == "KULISCH_FIXED"
        assert replay.verdict == "pass" if is_exact else replay.verdict != "fail"


def test_a_recorded_wrong_sum_differs():
    done = prism("replay", SAMPLES / "wrong_sum.pcap", "--timeout", 60, status=1)
    assert "frame 19: RESULT: element 370 for rank 0" in done.stdout


def test_a_lossy_switch_that_stays_up_takes_the_same_capture_again(tmp_path):
    path = save(tmp_path, operation("tree: 3, elements: 5000, mtu: 576"))
    with live_switch(faults=Faults(loss=0.05, duplicate=0.05)) as (switch, address):
        runs = [replayed(path, targets=[address], loops=2) for _ in range(2)]
        assert (switch.counts["released"], switch.contexts) == (4, {})
    assert [(run.verdict, run.compared) for run in runs] == [("pass", 30_000)] * 2


def test_macs_and_keys_are_rewritten(tmp_path):
    strange = [
        frame.replace(bytes.fromhex("0250524953"), bytes.fromhex("02aaaaaaaa"))
        for frame in operation("elements: 3")
    ]
    path, again = save(tmp_path, strange), tmp_path / "again.pcap"
    macs = {"switch_mac": "02:50:52:49:53:00", "manager_mac": "02:50:52:49:53:ff"}
    with live_switch() as (_, address):
        assert replayed(path, targets=[address]).verdict == "pass"
        rank = ["02:00:00:00:00:0a=02:00:00:00:07:07"]
        replay = replayed(path, targets=[address], key="9/*/*/4", macs=rank, capture=again, **macs)
        with pytest.raises(LinkError, match=r"no switch at .* answers as 02:00:00:00:00:01"):
            replayed(path, targets=[address], switch_mac="02:00:00:00:00:01", timeout=0.05)
    assert (replay.verdict, replay.done[0].live_key) == ("pass", "9/1/0/4/0")
    assert bytes.fromhex("020000000707") in {frame[6:12] for frame in frames_in(again)}


def test_a_tree_of_given_switches():
    with ExitStack() as stack:
        names = ("root", "leaf0", "leaf1")
        switches = [stack.enter_context(live_switch(name, "2x2")) for name in names]
        targets = [f"{switch.station.mac.hex(':')}={address}" for switch, address in switches]
        assert replayed(SAMPLES / "tree.pcap", targets=targets).compared == 400
        with pytest.raises(InputError, match="once for each recorded switch"):
            replayed(SAMPLES / "tree.pcap", targets=targets[:1])


def test_hardware_is_recognised_and_its_refusal_reported(tmp_path):
    replay = replayed(save(tmp_path, operation("elements: 4096")), profile="u280")
    assert (replay.verdict, replay.compared) == ("pass", 8192) and "hardware" in replay.notes[0]
    (finding,) = replayed(SAMPLES / "fp32.pcap", profile="u280").findings.listed()
    assert "STAGE at 02:50:52:49:53:00 is refused with INVALID" in finding.message


def test_broken_frames_reach_the_switch_and_nothing_stays_installed():
    with live_switch() as (switch, address):
        replay = replayed(SAMPLES / "bad_frames.pcap", targets=[address])
    assert (replay.verdict, replay.sent_blindly, switch.contexts) == ("inconclusive", 12, {})
    assert set(switch.drops) == {f"V{n}" for n in (1, 2, 4, 5, 6, 10, 16, 18, 19, 22, 24, 25)}


def test_pauses_are_kept_and_scaled(tmp_path):
    spec, path, again = tmp_path / "spec.yaml", tmp_path / "slow.pcap", tmp_path / "again.pcap"
    spec.write_text("frames: [operation: {elements: 1}, {operation: {elements: 1}, wait: 3000}]")
    prism("craft", spec, "-o", path)
    started = time.time()
    assert replayed(path, speed=10_000, capture=again).verdict == "pass"
    assert list(Capture(again))[-1].time - started >= 0.3


def test_a_cooked_capture_replays(tmp_path):
    frames = operation("tree: 2x2, elements: 5")
    cooked = [b"\0\0\0\1\0\6" + frame[6:12] + b"\0\0" + frame[12:] for frame in frames]
    replay = replayed(save(tmp_path, cooked, link=113))
    assert (replay.verdict, replay.compared) == ("pass", 20)


def test_raw_ethernet_and_its_mtu(tmp_path):
    jumbo = save(tmp_path, operation("elements: 5, mtu: 9000"))
    with Network() as network, ExitStack() as stack:
        tool, card = network.host(), network.host()
        network.cable(tool, card, mtu=1500)
        with card.entered():
            switch, _ = stack.enter_context(live_switch(kind="ethernet", listen="eth0"))
        with tool.entered():
            with pytest.raises(InputError, match=r"frame 1 needs an MTU of 9000, but .* 1500"):
                replayed(jumbo, link="ethernet", targets=["eth0"])
            assert not switch.counts and not switch.drops
            replay = replayed(SAMPLES / "fp32.pcap", link="ethernet", targets=["eth0"])
    assert (replay.verdict, replay.compared) == ("pass", 2000)


def test_a_silent_target_and_a_capture_with_nothing_to_compare(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{silent.getsockname()[1]}"
        done = prism(
            "replay", SAMPLES / "fp32.pcap", "--target", target, "--timeout", 0.1, status=1
        )
    assert f"no switch at {target}" in done.stderr
    assert replayed(save(tmp_path, crafted("caps_query"))).verdict == "inconclusive"


def test_loops_and_repeated_keys_never_reuse_a_key():
    rewriter, recorded = Rewriter((None,) * 5, 0, False), [KEY.pack(j, 1, 0, 1, 0) for j in (1, 2)]
    live = []
    for _ in range(3):
        live += [rewriter.new_key(key) for key in recorded + recorded[:1] * 20_000]
        rewriter.start_next_loop()
    assert len(set(live)) == len(live) and live[:2] == recorded
