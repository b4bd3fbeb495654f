"""PRISM v2.0 frames.

The names here are the Scapy layers, which are for people. They load on first use, so services
that import only the codec (`frames`, `context`, `train`) never pay for Scapy.
"""

from typing import Any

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


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from prism.wire import layers

    return getattr(layers, name)
