"""What people do with any Scapy layer."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from scapy.layers.l2 import Ether
from scapy.packet import fuzz

from prism.errors import InputError
from prism.exact import Format
from prism.wire import CapabilityPage, Context, Control, Data, NumberGroup, Prism, Progress, Result


def through_bytes(packet):
    return Ether(bytes(packet))


def test_changing_a_default_record_leaves_other_packets_alone():
    before = [bytes(layer()) for layer in (Data, Context, CapabilityPage)]
    Data().groups[0].values = [5]
    Data().groups[0].values.append(6)
    Context().bindings[0].rank_id = 9
    CapabilityPage().records[0].maximum_terms = 3
    assert [bytes(layer()) for layer in (Data, Context, CapabilityPage)] == before


@pytest.mark.parametrize("format", ["FP32", "KULISCH"])
def test_dissected_values_can_be_changed_in_place(format):
    group = NumberGroup(format=format, values=[1, 2, 3])
    packet = through_bytes(Ether() / Prism() / Data(groups=[group]))
    assert pickle.loads(pickle.dumps(packet[NumberGroup].values)) == [1, 2, 3]
    packet[NumberGroup].values[0] = 7
    packet[NumberGroup].values.reverse()
    assert through_bytes(packet)[NumberGroup].values == [3, 2, 7]


def test_values_may_have_several_axes():
    group = NumberGroup(format="KULISCH", values=np.float32([[1, 2], [3, 4]]))
    assert NumberGroup(bytes(group)).values == [1, 2, 3, 4]


def test_an_int8_value_out_of_range_is_named():
    with pytest.raises(InputError, match="from -128 to 127"):
        bytes(NumberGroup(format="INT8", values=[300]))


def test_a_context_can_be_fuzzed():
    assert len({bytes(Prism() / Control() / fuzz(Context())) for _ in range(5)}) == 5


def test_answers_pair_with_their_requests():
    def answers(reply, request, job_id=1):
        reply, request = Ether() / Prism(job_id=job_id) / reply, Ether() / Prism() / request
        return through_bytes(reply).answers(through_bytes(request))

    commit = Control(control_command="COMMIT", transaction_id=2)
    assert answers(Control(control_command="ACK", transaction_id=2), commit)
    assert answers(Control() / CapabilityPage(), Control())
    assert answers(Progress(), Data())
    assert answers(Result(source_endpoint=10), Data())
    assert not answers(Control(control_command="ACK", transaction_id=1), commit)
    assert not answers(commit, commit)
    assert not answers(Data(), Data())
    assert not answers(Progress(), Data(), job_id=2)
    assert not answers(Progress(source_endpoint=11), Data())


@pytest.mark.parametrize(
    ("format", "values"),
    [
        (Format.FP32, np.arange(2000, dtype=np.float32)),
        ("FP32", np.uint32([0x7FC00001, 0x80000000]).view(np.float32)),
        ("BF16", [np.nan, -np.inf, np.float32(1.5)]),
        ("INT8", np.int8([1, -2])),
        ("KULISCH", [Fraction(2**100 + 1, 2**60), np.nan, -0.0]),
    ],
)
def test_groups_compare_and_print_by_their_bits(format, values):
    built = Prism() / Data(groups=[NumberGroup(format=format, values=values)])
    for packet in (built, Prism(bytes(built))):
        assert packet == packet.copy()
        assert bytes(eval(packet.command())) == bytes(built)
    assert built[NumberGroup] != NumberGroup(format=format, values=values[::-1])
    assert NumberGroup(values=[0.0]) != NumberGroup(values=[-0.0])
