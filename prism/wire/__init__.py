"""PRISM v2.0 frames.

The names here are the Scapy layers, which are for people. They load on first use, so services
that import only the codec (`frames`, `context`, `train`) never pay for Scapy.
"""

# Not the `lazy` keyword, so that the fuzzer can read this file: see docs/development.md.
__lazy_modules__ = ["prism.wire.layers"]

from prism.wire.layers import (
    Binding,
    Capability,
    CapabilityPage,
    Context,
    Control,
    Data,
    Hole,
    NumberGroup,
    Prism,
    Progress,
    Result,
    dissect,
)

__all__ = [  # noqa: RUF022
    "Prism",
    "Control",
    "Context",
    "Binding",
    "CapabilityPage",
    "Capability",
    "Data",
    "Result",
    "NumberGroup",
    "Progress",
    "Hole",
    "dissect",
]
