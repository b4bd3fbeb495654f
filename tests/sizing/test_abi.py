"""The generated constants, used by gcc and Verilator to read a frame that we did not build."""

import json
import subprocess

import pytest

from tests.support import prism, program

# The specification's worked PROGRESS frame.
FRAME = (
    "02000000000a 025052495300 88b5 20 04 0000000000000007 0001 0000 0001 00000000"
    "000a 0001 000a 00000001 00000002 0001 00008000 00 01 0000 0000"
).replace(" ", "")

C_PROGRAM = """
#include <stdio.h>
#include "prism_abi.h"
#include "prism_abi.h"
#define READ(field) read_field(PRISM_##field##_OFFSET, PRISM_##field##_SIZE)
static const unsigned char frame[PRISM_PROGRESS_SIZE] = {BYTES};
static unsigned long read_field(int offset, int size) {
    return size ? read_field(offset, size - 1) << 8 | frame[offset + size - 1] : 0;
}
int main(void) {
    printf("%d %d %lu %lu %d %d", READ(PREFIX_ETHERTYPE) == PRISM_ETHERTYPE,
        READ(PREFIX_OPCODE) == PRISM_OPCODE_PROGRESS, READ(PREFIX_JOB_ID),
        READ(PROGRESS_CREDIT_BYTES), READ(PROGRESS_FLAGS) == PRISM_PROGRESS_FLAG_COMPLETE,
        -PRISM_KULISCH_UNIT_EXPONENT);
    return 0;
}
"""

BENCH = """
module bench;
  import prism_abi_pkg::*;
  localparam prism_progress_t FRAME = 480'hBYTES;
  if (FRAME.prefix.opcode != PRISM_OPCODE_PROGRESS || FRAME.prefix.job_id != 7
      || FRAME.credit_bytes != CREDIT || FRAME.flags != PRISM_PROGRESS_FLAG_COMPLETE
      || $bits(prism_stream_t) != 8 * 56 || $bits(prism_context_t) != 8 * PRISM_CONTEXT_SIZE)
  begin : g_wrong
    $error("the frame is misread");
  end
endmodule
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abi")
    prism("abi", cwd=folder)
    return folder


def test_gcc_reads_a_frame_with_the_header(folder):
    values = ",".join(map(str, bytes.fromhex(FRAME)))
    (folder / "read.c").write_text(C_PROGRAM.replace("{BYTES}", f"{{{values}}}"))
    strict = "-std=c89", "-pedantic", "-Wall", "-Wextra", "-Werror"
    subprocess.run([program("gcc"), *strict, "read.c", "-o", "read"], cwd=folder, check=True)
    assert subprocess.check_output([folder / "read"], text=True) == "1 1 7 32768 1 149"


@pytest.mark.parametrize("credit", [32768, 1])
def test_verilator_lints_the_package_and_reads_a_frame_with_it(folder, credit):
    (folder / "bench.sv").write_text(BENCH.replace("BYTES", FRAME).replace("CREDIT", str(credit)))
    command = [program("verilator"), "--lint-only", "-Wall", "prism_abi_pkg.sv", "bench.sv"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if credit == 32768:
        assert (done.returncode, done.stderr) == (0, "")
    else:
        assert "the frame is misread" in done.stderr


def test_the_json_has_the_specifications_sizes_and_no_gaps(folder):
    document = json.loads((folder / "prism_abi.json").read_text())
    assert {name: layout["size"] for name, layout in document["layouts"].items()} == {
        **{"prefix": 34, "control": 48, "stream": 56, "progress": 60, "group": 4, "hole": 8},
        **{"context": 48, "binding": 24, "page": 4, "capability": 32},
    }
    for name, layout in document["layouts"].items():
        end = 34 if layout["origin"] == "frame" and name != "prefix" else 0
        for field in layout["fields"].values():
            assert field["offset"] == end
            end += field["size"]
    policy = document["layouts"]["context"]["fields"]["output_policy"]
    assert (policy["offset"], document["codes"][policy["codes"]]["AUTO"]) == (26, 0xFF)


def test_one_format_goes_to_standard_output_or_a_file(folder, tmp_path):
    assert prism("abi", "--format", "c").stdout == (folder / "prism_abi.h").read_text()
    prism("abi", "--format", "sv", "-o", tmp_path / "wire.sv")
    assert [path.read_text() for path in tmp_path.iterdir()] == [
        (folder / "prism_abi_pkg.sv").read_text()
    ]


def test_nothing_is_written_if_one_file_cannot_be(tmp_path):
    (tmp_path / "prism_abi.json").mkdir()
    assert "prism_abi.json" in prism("abi", "-o", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["prism_abi.json"]
