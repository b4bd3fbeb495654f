"""Frames and whole operations from YAML, deliberately broken ones too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from prism.capture.craft_damage import damaged, with_fields
from prism.capture.craft_operation import MOST_BYTES, Named, Script
from prism.capture.craft_spec import Damage, Defaults, Edit, Entry, Spec, SpecError, key_from
from prism.documents import Document, Place, parse_document, read_document
from prism.wire import pcap
from prism.wire.layout import KEY
lazy from prism.capture.craft_frames import FrameBuilder  # loads Scapy

_FRAME_INTERVAL = 10e-6
_MOST_FRAMES = 4_000_000
_LONGEST_WAIT = 2**31  # seconds, in all
Timed = tuple[float, bytes]


def craft_file(path: Path) -> list[Timed]:
    """Each frame of a spec, after its time in seconds."""
    return _craft(read_document(path, Spec))


def craft_text(text: str, name: str = "the spec") -> list[Timed]:
    return _craft(parse_document(text, Spec, name))


def write_pcap(frames: Iterable[Timed], file: BinaryIO) -> None:
    file.write(pcap.FILE_HEADER)
    file.writelines(pcap.records([frame], time) for time, frame in frames)


def _craft(document: Document[Spec]) -> list[Timed]:
    defaults = Defaults()
    timed: list[Timed] = []
    waited, operations, size = 0.0, 0, 0
    for index, entry in enumerate(document.value.frames):
        place, waited = ("frames", index), waited + entry.wait
        try:
            if waited > _LONGEST_WAIT:
                raise SpecError(
                    (*place, "wait"), "the waits add up to more than a capture can hold"
                )
            for frame in _frames(entry, defaults, operations, place):
                timed.append((waited + len(timed) * _FRAME_INTERVAL, frame))
                size += len(frame)
                if len(timed) > _MOST_FRAMES or size > 2 * MOST_BYTES:
                    raise SpecError(place, f"past the limit of {_MOST_FRAMES:,} frames or 2 GiB")
        except SpecError as error:
            raise document.error(error.place, error.message) from None
        operations += entry.kind == "operation"
    return timed


def _frames(entry: Entry, defaults: Defaults, operations: int, place: Place) -> Iterator[bytes]:
    kind = entry.kind
    here = (*place, kind)
    if kind != "operation":
        frame = entry.raw
        if kind != "raw":
            frame = FrameBuilder(defaults).build(kind, getattr(entry, kind) or {}, here)
        yield from [damaged(frame, entry, defaults.kulisch_bits, place)] * entry.repeat
        return
    for name in entry.model_fields_set & Damage.model_fields.keys():
        raise SpecError((*place, name), "for an operation, this belongs in one of its edits")
    if entry.operation is None:
        raise SpecError(here, "give either inputs, or elements for random ones")
    job, group, group_generation, operation, generation = KEY.unpack(defaults.key)
    generation = (generation + bool(operations)) % 2**32
    key = KEY.pack(job, group, group_generation, operation, generation)
    defaults.key = key_from(entry.operation.key, key, (*here, "key"))
    script = Script(entry.operation, defaults.key, here)
    defaults.kulisch_bits = script.kulisch_bits
    yield from _edited(script.frames(), entry.operation.edits, script.kulisch_bits, here)


def _edited(frames: list[Named], edits: list[Edit], bits: int, place: Place) -> Iterator[bytes]:
    """Edits count the frames of the unedited operation, so none disturbs another."""
    copies: dict[int, int] = {}
    places: defaultdict[str, list[int]] = defaultdict(list)
    for at, (kind, _) in enumerate(frames):
        places[kind].append(at)
    for index, edit in enumerate(edits):
        here = (*place, "edits", index)
        matches = places[edit.select]
        if edit.nth != "all":
            nth = len(matches) if edit.nth == "last" else edit.nth
            if not 1 <= nth <= len(matches):
                message = f"the {edit.select} frames are numbered from 1 to {len(matches)}"
                raise SpecError((*here, "nth"), message if matches else "there is no such frame")
            matches = [matches[nth - 1]]
        for at in matches:
            kind, frame = frames[at]
            frame = with_fields(frame, kind, edit.changes, (*here, "set"))
            frames[at] = kind, damaged(frame, edit, bits, here)
            if edit.drop or edit.repeat != 1:
                copies[at] = 0 if edit.drop else edit.repeat
    for at, (_, frame) in enumerate(frames):
        yield from [frame] * copies.get(at, 1)
