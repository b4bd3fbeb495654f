"""Generated from the Scapy layers by `python -m prism.wire.generate`. Do not edit."""

from struct import Struct
from typing import NamedTuple

import numpy as np


class Key(NamedTuple):
    job_id: int
    group_id: int
    group_generation: int
    operation_id: int
    operation_generation: int


KEY = Struct(">QHHHI")


class Prefix(NamedTuple):
    destination_mac: bytes
    source_mac: bytes
    ethertype: int
    version: int
    opcode: int
    key: bytes


PREFIX = Struct(">6s6sHBB18s")


class ControlHeader(NamedTuple):
    destination_mac: bytes
    source_mac: bytes
    ethertype: int
    version: int
    opcode: int
    key: bytes
    transaction_id: int
    source_endpoint: int
    destination_endpoint: int
    control_command: int
    control_status: int
    body_bytes: int
    fragment_index: int
    fragment_count: int


CONTROL = Struct(">6s6sHBB18sIHHBBHBB")
CONTROL_DTYPE = np.dtype(
    [
        ("destination_mac", "V6"),
        ("source_mac", "V6"),
        ("ethertype", ">u2"),
        ("version", ">u1"),
        ("opcode", ">u1"),
        ("key", "V18"),
        ("transaction_id", ">u4"),
        ("source_endpoint", ">u2"),
        ("destination_endpoint", ">u2"),
        ("control_command", ">u1"),
        ("control_status", ">u1"),
        ("body_bytes", ">u2"),
        ("fragment_index", ">u1"),
        ("fragment_count", ">u1"),
    ]
)


class StreamHeader(NamedTuple):
    destination_mac: bytes
    source_mac: bytes
    ethertype: int
    version: int
    opcode: int
    key: bytes
    source_endpoint: int
    destination_endpoint: int
    packet_id: int
    first_element: int
    element_count: int
    group_count: int
    flags: int
    body_bytes: int
    stream_id: int
    reserved: int


STREAM = Struct(">6s6sHBB18sHHIIHBBHHH")
STREAM_DTYPE = np.dtype(
    [
        ("destination_mac", "V6"),
        ("source_mac", "V6"),
        ("ethertype", ">u2"),
        ("version", ">u1"),
        ("opcode", ">u1"),
        ("key", "V18"),
        ("source_endpoint", ">u2"),
        ("destination_endpoint", ">u2"),
        ("packet_id", ">u4"),
        ("first_element", ">u4"),
        ("element_count", ">u2"),
        ("group_count", ">u1"),
        ("flags", ">u1"),
        ("body_bytes", ">u2"),
        ("stream_id", ">u2"),
        ("reserved", ">u2"),
    ]
)


class ProgressHeader(NamedTuple):
    destination_mac: bytes
    source_mac: bytes
    ethertype: int
    version: int
    opcode: int
    key: bytes
    source_endpoint: int
    destination_endpoint: int
    stream_id: int
    packet_id: int
    cumulative_element: int
    credit_intervals: int
    credit_bytes: int
    status: int
    flags: int
    hole_count: int
    reserved: int


PROGRESS = Struct(">6s6sHBB18sHHHIIHIBBHH")
PROGRESS_DTYPE = np.dtype(
    [
        ("destination_mac", "V6"),
        ("source_mac", "V6"),
        ("ethertype", ">u2"),
        ("version", ">u1"),
        ("opcode", ">u1"),
        ("key", "V18"),
        ("source_endpoint", ">u2"),
        ("destination_endpoint", ">u2"),
        ("stream_id", ">u2"),
        ("packet_id", ">u4"),
        ("cumulative_element", ">u4"),
        ("credit_intervals", ">u2"),
        ("credit_bytes", ">u4"),
        ("status", ">u1"),
        ("flags", ">u1"),
        ("hole_count", ">u2"),
        ("reserved", ">u2"),
    ]
)


class GroupRecord(NamedTuple):
    format: int
    flags: int
    elements: int


GROUP = Struct(">BBH")


class HoleRecord(NamedTuple):
    hole_first: int
    hole_end: int


HOLE = Struct(">II")


class ContextRecord(NamedTuple):
    role: int
    child_count: int
    result_count: int
    reserved1: int
    parent_endpoint: int
    original_terms: int
    window_intervals: int
    window_bytes: int
    element_count: int
    kulisch_bits: int
    mtu: int
    accumulator: int
    partial_policy: int
    output_policy: int
    accepted_formats: int
    collective: int
    reserved2: bytes
    manager_mac: bytes
    manager_port: int
    maximum_terms: int
    rank_formats: int
    reserved3: bytes


CONTEXT = Struct(">BBBBHIHIIHHBBBBB3s6sHIB3s")


class BindingRecord(NamedTuple):
    local_endpoint: int
    peer_endpoint: int
    local_port: int
    peer_kind: int
    flags: int
    peer_mac: bytes
    rank_id: int
    original_terms: int
    formats: int
    reserved: bytes


BINDING = Struct(">HHHBB6sHIB3s")


class PageRecord(NamedTuple):
    record_count: int
    reserved: int


PAGE = Struct(">HH")


class CapabilityRecord(NamedTuple):
    rank_format: int
    accumulator: int
    partial_policy: int
    output_policy: int
    maximum_terms: int
    maximum_elements: int
    maximum_kulisch_bits: int
    mtus: int
    window_intervals: int
    replay_depth: int
    window_bytes: int
    maximum_children: int
    maximum_bindings: int
    flags: int


CAPABILITY = Struct(">BBBBIIHHHHIHHI")
GROUP_DTYPE = np.dtype(
    [
        ("format", ">u1"),
        ("flags", ">u1"),
        ("elements", ">u2"),
    ]
)
