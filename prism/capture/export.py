"""An operation's inputs and result, as arrays."""

from collections import defaultdict
from pathlib import Path

import numpy as np
lazy from safetensors.numpy import save as encode

from prism.capture.examination import Examination
from prism.capture.findings import Findings
from prism.capture.names import KeyPattern, key_matches
from prism.capture.reader import Capture
from prism.capture.runs import Assumptions
from prism.capture.sorter import Sorter
from prism.errors import InputError, PrismError
from prism.exact import Sum
from prism.exact.arrays import to_array
from prism.exact.compact import concatenate
from prism.exact.formats import DTYPES, Array, Format
from prism.exact.kulisch import Values
from prism.files import replacing
from prism.wire.codes import ANY_FORMAT, Opcode, formats_in
from prism.wire.train import Route


class IncompleteError(PrismError):
    """The capture does not hold what was asked for."""

    exit_status = 3


def operation_arrays(
    path: Path | str, operation: KeyPattern | None = None
) -> tuple[dict[str, Array], list[str]]:
    """The arrays of the one matching operation, and the names of those that are not whole."""
    capture, findings = Capture(path), Findings()
    found: tuple[dict[str, Array], list[str]] | None = None
    key = ""
    for each in Sorter(findings).operations(capture):
        if each.streams and (operation is None or key_matches(each.key, operation)):
            examination = Examination(each, Assumptions(), findings)
            if found:
                raise InputError(
                    f"{capture.name} holds several operations, such as {key} and "
                    f"{examination.key}; choose one with --operation"
                )
            found, key = _arrays(examination), examination.key
    if found is None:
        raise IncompleteError(f"{capture.name} has no DATA or RESULT of such an operation")
    return found


def _arrays(examination: Examination) -> tuple[dict[str, Array], list[str]]:
    topology, readers = examination.topology, examination.readers
    if topology.record is None:
        raise IncompleteError(f"the STAGE of {examination.key} is not in the capture")
    length, bits = topology.record.element_count, topology.record.kulisch_bits
    names: defaultdict[str, list[Route]] = defaultdict(list)
    for route in topology.sources:
        rank = topology.rank_of(route)
        name = f"partial_{route.source_mac.hex()}" if rank is None else f"rank{rank}"
        names[name if name not in names else f"{name}_{len(names)}"].append(route)
    names["result"] = [route for route in topology.flows if route.opcode == Opcode.RESULT]
    wanted = {route for routes in names.values() for route in routes}
    pieces: dict[Route, list[Values]] = {route: [] for route in wanted}
    for blocks in examination.blocks():
        for route in wanted:
            if block := blocks.get(route):
                pieces[route].append(block.values)
    arrays = {}
    for name, routes in names.items():
        for route in [route for route in routes if readers[route].covered == length][:1]:
            values, formats = concatenate(pieces[route])[:length], topology.flows[route].formats
            format = Format.AUTO if formats == ANY_FORMAT else formats_in(formats)[-1]
            is_as_sent = isinstance(values, np.ndarray) and format in DTYPES
            arrays[name] = (
                values if is_as_sent else to_array(Sum([values]), format, bits, (length,))
            )
    return arrays, [name for name in names if name not in arrays]  # type: ignore[return-value]


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise InputError(f"cannot export to {path}: the name must end in .npz or .safetensors")


def save(arrays: dict[str, Array], path: Path) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".safetensors":
            file.write(encode(arrays))
            return
        # NumPy's format has no bfloat16, and float32 holds it exactly.
        bfloat16 = DTYPES[Format.BF16]
        wide = {n: a.astype(np.float32) if a.dtype == bfloat16 else a for n, a in arrays.items()}
        np.savez(file, **wide)  # type: ignore[arg-type]
