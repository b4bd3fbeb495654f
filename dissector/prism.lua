-- The PRISM v2.0 dissector, for Wireshark 4.0 and later (Lua 5.2 to 5.4).
-- Generated from the Scapy layers and dissector/parts by `python -m prism.wire.generate`.
-- Do not edit.

-- An installed copy and one named on the command line would clash.
if package.loaded.prism_collective then return end
package.loaded.prism_collective = true

local byte, sub = string.byte, string.sub

local ETHERTYPE = 34997
local VERSION = 32
local ETHERNET_HEADER_BYTES = 14
local SHORTEST_FRAME = 60
local SMALLEST_MTU = 576
local LARGEST_MTU = 9216
local NO_ID = 65535
local MOST_HOLES = 32
local ANY_FORMAT = 31
local NATIVE_MASK = 15
local KEY_OFFSET = 2
local UNIT_EXPONENT = -149
local NARROWEST = 8
local WIDEST = 4096
local USUAL_WIDTH = 279
local Opcode = {
    CONTROL = 0x1,
    DATA = 0x2,
    RESULT = 0x3,
    PROGRESS = 0x4,
}
local Command = {
    STAGE = 0x1,
    COMMIT = 0x2,
    COMPLETE = 0x3,
    RELEASE = 0x4,
    ACK = 0x5,
    ABORT = 0x6,
    CAPS_QUERY = 0x7,
    CAPS_RESPONSE = 0x8,
}
local ControlStatus = {
    OK = 0x0,
    INVALID = 0x1,
    UNSUPPORTED = 0x2,
    NO_RESOURCE = 0x3,
    BAD_STATE = 0x4,
    STALE_GENERATION = 0x5,
    TRANSACTION_CONFLICT = 0x6,
    BINDING_INVALID = 0x7,
}
local StreamFlag = {
    LAST = 0x1,
    ACCUMULATION_INEXACT = 0x2,
}
local ProgressStatus = {
    ACCEPTED = 0x0,
    DUPLICATE = 0x1,
    RETRY = 0x2,
    OUT_OF_WINDOW = 0x3,
    REJECTED = 0x4,
}
local ProgressFlag = {
    COMPLETE = 0x1,
}
local Format = {
    INT8 = 0x1,
    FP16 = 0x2,
    BF16 = 0x3,
    FP32 = 0x4,
    KULISCH = 0x80,
    AUTO = 0xff,
}
local Role = {
    SINGLE = 0x1,
    LEAF = 0x2,
    INTERNAL = 0x3,
    ROOT = 0x4,
}
local Accumulator = {
    FP32_ARRIVAL = 0x1,
    KULISCH_FIXED = 0x80,
}
local FormatBit = {
    INT8 = 0x1,
    FP16 = 0x2,
    BF16 = 0x4,
    FP32 = 0x8,
    KULISCH = 0x10,
}
local Collective = {
    REDUCE = 0x1,
    ALLREDUCE = 0x2,
}
local PeerKind = {
    RANK = 0x1,
    PRISM = 0x2,
}
local BindingFlag = {
    RESULT = 0x1,
}
local MtuBit = {
    MTU_576 = 0x1,
    MTU_1500 = 0x2,
    MTU_9000 = 0x4,
}
local CapabilityFlag = {
    SHARED_PORT = 0x1,
    TREE_ROLES = 0x2,
}
local State = {
    FINITE = 0x0,
    NAN = 0x1,
    PLUS_INFINITY = 0x2,
    MINUS_INFINITY = 0x3,
    PLUS_ZERO = 0x4,
    MINUS_ZERO = 0x5,
}
local NATIVE = {
    [Format.INT8] = {size = 1, mask = 0x1},
    [Format.FP16] = {size = 2, mask = 0x2, exponent_bits = 5, fraction_bits = 10},
    [Format.BF16] = {size = 2, mask = 0x4, exponent_bits = 8, fraction_bits = 7},
    [Format.FP32] = {size = 4, mask = 0x8, exponent_bits = 8, fraction_bits = 23},
}
local RULES = {
    V1 = "The EtherType is 0x88B5, the version 0x20 and the class 1 to 4",
    V2 = "The frame ends with its body, or is padded with zeros to exactly 60 bytes",
    V3 = "The frame fits the MTU",
    V4 = "Reserved bytes and unassigned bits are zero",
    V5 = "The command is assigned",
    V6 = "Only CAPS_RESPONSE is fragmented, with an index below the count",
    V7 = "Only STAGE and CAPS_RESPONSE have a body, and a STAGE holds a whole context",
    V8 = "CONTROL reaches a node from its manager, between control endpoints, with status 0",
    V9 = "A context has children, and its length follows from its counts",
    V10 = "A context's code points are assigned, and its term bound and masks are usable",
    V11 = "A context's endpoint lists agree with its bindings",
    V12 = "A binding has two endpoints and accepts some format",
    V13 = "A rank binding has a rank ID, one term and one native format; a node has no rank ID",
    V14 = "A capability page is whole, repeats no tuple, and agrees on node-wide limits",
    V15 = "A capability has assigned code points and usable limits",
    V16 = "ACCUMULATION_INEXACT is empty and LAST; any other frame has groups and elements",
    V17 = "The elements end at or before 2^32",
    V18 = "A group has a concrete format, values and zero padding, and lies inside the body",
    V19 = "The groups fill the body and add up to the element count",
    V20 = "A Kulisch element's state agrees with its integer, which fits the width",
    V21 = "The key names a committed context, and the frame is addressed to the receiver",
    V22 = "The endpoints, stream ID, source MAC and arrival port match a binding",
    V23 = "DATA comes from a child, and RESULT from a parent that has the result flag",
    V24 = "Every group's format is one that the binding accepts",
    V25 = "The frame ends inside the vector, and has LAST exactly when it ends the vector",
    V26 = "A PROGRESS status is assigned, and its holes are few, nonempty and sorted",
}

-- The protocol, its preferences, and the fields that are not at a fixed place in a layer.

local protocol = Proto("prism_collective", "PRISM NumberGroup Protocol 2.0")
protocol.prefs.kulisch_bits = Pref.uint("Fallback Kulisch width", USUAL_WIDTH,
    "The width W in bits, for operations whose STAGE is not in the capture")
protocol.prefs.mtu = Pref.uint("Fallback MTU", LARGEST_MTU,
    "The MTU that frames must fit when no STAGE gives one")
protocol.prefs.values = Pref.bool("List element values", true,
    "Without them, printing the whole tree of a long capture is much faster")

local fields, filter_names = {}, {}

local function declare(kind, name, ...)
    if not fields[name] then
        fields[name] = ProtoField[kind](name, ...)
        filter_names[fields[name]] = name
    end
    return fields[name]
end

local function names_of(codes)
    local names = {}
    for name, code in pairs(codes) do names[code] = name end
    return names
end

local function sum_of(bits)
    local sum = 0
    for _, bit in pairs(bits) do sum = sum + bit end
    return sum
end

local FIELD = {
    unknown = declare("bytes", "prism.unknown", "Bytes in no group"),
    padding = declare("bytes", "prism.padding", "Padding or trailer"),
    values = declare("bytes", "prism.group.values", "Values"),
    group_padding = declare("bytes", "prism.group.padding", "Padding"),
    value = declare("double", "prism.value", "Value"),
    nan = declare("uint32", "prism.value.nan", "NaN at element"),
    state = declare("uint8", "prism.value.state", "Kulisch state", base.DEC, names_of(State)),
    exact = declare("string", "prism.value.exact", "Exact value"),
    width = declare("uint16", "prism.kulisch_bits", "Kulisch width"),
    child = declare("uint16", "prism.context.child_endpoint", "Child endpoint"),
    result = declare("uint16", "prism.context.result_endpoint", "Result endpoint"),
    rule = declare("string", "prism.rule", "Broken rule"),
    stage_in = declare("framenum", "prism.stage_in", "Staged in"),
    response_in = declare("framenum", "prism.response_in", "Answered in",
        base.NONE, frametype.RESPONSE),
    response_to = declare("framenum", "prism.response_to", "Answer to",
        base.NONE, frametype.REQUEST),
    original = declare("framenum", "prism.retransmission_of", "Retransmission of"),
}

local EXPERT = {}
for name, item in pairs({
    invalid = {"The frame breaks a validity rule", "MALFORMED", "ERROR"},
    artefact = {"The frame's length is wrong, perhaps only in the capture", "PROTOCOL", "WARN"},
    cut = {"The capture holds only the start of the frame", "UNDECODED", "NOTE"},
    retransmission = {"Retransmission", "SEQUENCE", "NOTE"},
    refused = {"The receiver refused the frame", "RESPONSE_CODE", "WARN"},
    voided = {"The operation is void", "SEQUENCE", "WARN"},
}) do
    EXPERT[name] =
        ProtoExpert.new("prism." .. name, item[1], expert.group[item[2]], expert.severity[item[3]])
end

-- The layers. Header offsets count from the end of the Ethernet header, and sizes include them.
-- Reading into a layer's `scratch` table spares the garbage collector.

local PREFIX = {
    size = 20, scratch = {},
    {name = "version", offset = 0, size = 1,
        field = declare("uint8", "prism.version", "Version", base.HEX)},
    {name = "opcode", offset = 1, size = 1,
        field = declare("uint8", "prism.opcode", "Class", base.DEC, names_of(Opcode))},
    {name = "job_id", offset = 2, size = 8,
        field = declare("uint64", "prism.job_id", "Job ID", base.DEC)},
    {name = "group_id", offset = 10, size = 2,
        field = declare("uint16", "prism.group_id", "Group ID", base.DEC)},
    {name = "group_generation", offset = 12, size = 2,
        field = declare("uint16", "prism.group_generation", "Group generation", base.DEC)},
    {name = "operation_id", offset = 14, size = 2,
        field = declare("uint16", "prism.operation_id", "Operation ID", base.DEC)},
    {name = "operation_generation", offset = 16, size = 4,
        field = declare("uint32", "prism.operation_generation", "Operation generation", base.DEC)},
    read = function(bytes, at, record)
        local b1, b2 =
            byte(bytes, at + 1, at + 2)
        record.version = b1
        record.opcode = b2
        return record
    end,
}

local CONTROL = {
    size = 34, scratch = {},
    {name = "transaction_id", offset = 20, size = 4,
        field = declare("uint32", "prism.transaction_id", "Transaction ID", base.DEC)},
    {name = "source_endpoint", offset = 24, size = 2,
        field = declare("uint16", "prism.source_endpoint", "Source endpoint", base.DEC)},
    {name = "destination_endpoint", offset = 26, size = 2,
        field = declare("uint16", "prism.destination_endpoint", "Destination endpoint", base.DEC)},
    {name = "control_command", offset = 28, size = 1,
        field = declare("uint8", "prism.command", "Control command", base.DEC, names_of(Command))},
    {name = "control_status", offset = 29, size = 1,
        field = declare("uint8", "prism.control_status", "Control status", base.DEC, names_of(ControlStatus))},
    {name = "body_bytes", offset = 30, size = 2,
        field = declare("uint16", "prism.body_bytes", "Body bytes", base.DEC)},
    {name = "fragment_index", offset = 32, size = 1,
        field = declare("uint8", "prism.fragment_index", "Fragment index", base.DEC)},
    {name = "fragment_count", offset = 33, size = 1,
        field = declare("uint8", "prism.fragment_count", "Fragment count", base.DEC)},
    read = function(bytes, at, record)
        local b21, b22, b23, b24, b25, b26, b27, b28, b29, b30, b31, b32, b33, b34 =
            byte(bytes, at + 21, at + 34)
        record.transaction_id = b21 * 0x1000000 + b22 * 0x10000 + b23 * 0x100 + b24
        record.source_endpoint = b25 * 0x100 + b26
        record.destination_endpoint = b27 * 0x100 + b28
        record.control_command = b29
        record.control_status = b30
        record.body_bytes = b31 * 0x100 + b32
        record.fragment_index = b33
        record.fragment_count = b34
        return record
    end,
}

local STREAM = {
    size = 42, scratch = {},
    {name = "source_endpoint", offset = 20, size = 2,
        field = declare("uint16", "prism.source_endpoint", "Source endpoint", base.DEC)},
    {name = "destination_endpoint", offset = 22, size = 2,
        field = declare("uint16", "prism.destination_endpoint", "Destination endpoint", base.DEC)},
    {name = "packet_id", offset = 24, size = 4,
        field = declare("uint32", "prism.packet_id", "Packet ID", base.DEC)},
    {name = "first_element", offset = 28, size = 4,
        field = declare("uint32", "prism.first_element", "First element", base.DEC)},
    {name = "element_count", offset = 32, size = 2,
        field = declare("uint16", "prism.element_count", "Element count", base.DEC)},
    {name = "group_count", offset = 34, size = 1,
        field = declare("uint8", "prism.group_count", "Group count", base.DEC)},
    {name = "flags", offset = 35, size = 1,
        field = declare("uint8", "prism.flags", "Flags", base.HEX),
        bits = {
            declare("bool", "prism.flags.last", "LAST", 8, nil, 0x1),
            declare("bool", "prism.flags.accumulation_inexact", "ACCUMULATION_INEXACT", 8, nil, 0x2),
    }},
    {name = "body_bytes", offset = 36, size = 2,
        field = declare("uint16", "prism.body_bytes", "Body bytes", base.DEC)},
    {name = "stream_id", offset = 38, size = 2,
        field = declare("uint16", "prism.stream_id", "Stream ID", base.DEC)},
    {name = "reserved", offset = 40, size = 2,
        field = declare("uint16", "prism.reserved", "Reserved", base.HEX)},
    read = function(bytes, at, record)
        local b21, b22, b23, b24, b25, b26, b27, b28, b29, b30, b31, b32, b33, b34, b35, b36, b37, b38, b39, b40, b41, b42 =
            byte(bytes, at + 21, at + 42)
        record.source_endpoint = b21 * 0x100 + b22
        record.destination_endpoint = b23 * 0x100 + b24
        record.packet_id = b25 * 0x1000000 + b26 * 0x10000 + b27 * 0x100 + b28
        record.first_element = b29 * 0x1000000 + b30 * 0x10000 + b31 * 0x100 + b32
        record.element_count = b33 * 0x100 + b34
        record.group_count = b35
        record.flags = b36
        record.body_bytes = b37 * 0x100 + b38
        record.stream_id = b39 * 0x100 + b40
        record.reserved = b41 * 0x100 + b42
        return record
    end,
}

local PROGRESS = {
    size = 46, scratch = {},
    {name = "source_endpoint", offset = 20, size = 2,
        field = declare("uint16", "prism.source_endpoint", "Source endpoint", base.DEC)},
    {name = "destination_endpoint", offset = 22, size = 2,
        field = declare("uint16", "prism.destination_endpoint", "Destination endpoint", base.DEC)},
    {name = "stream_id", offset = 24, size = 2,
        field = declare("uint16", "prism.stream_id", "Stream ID", base.DEC)},
    {name = "packet_id", offset = 26, size = 4,
        field = declare("uint32", "prism.packet_id", "Packet ID", base.DEC)},
    {name = "cumulative_element", offset = 30, size = 4,
        field = declare("uint32", "prism.progress.cumulative_element", "Watermark", base.DEC)},
    {name = "credit_intervals", offset = 34, size = 2,
        field = declare("uint16", "prism.progress.credit_intervals", "Credit intervals", base.DEC)},
    {name = "credit_bytes", offset = 36, size = 4,
        field = declare("uint32", "prism.progress.credit_bytes", "Credit bytes", base.DEC)},
    {name = "status", offset = 40, size = 1,
        field = declare("uint8", "prism.progress.status", "Status", base.DEC, names_of(ProgressStatus))},
    {name = "flags", offset = 41, size = 1,
        field = declare("uint8", "prism.flags", "Flags", base.HEX),
        bits = {
            declare("bool", "prism.flags.complete", "COMPLETE", 8, nil, 0x1),
    }},
    {name = "hole_count", offset = 42, size = 2,
        field = declare("uint16", "prism.progress.hole_count", "Hole count", base.DEC)},
    {name = "reserved", offset = 44, size = 2,
        field = declare("uint16", "prism.reserved", "Reserved", base.HEX)},
    read = function(bytes, at, record)
        local b21, b22, b23, b24, b25, b26, b27, b28, b29, b30, b31, b32, b33, b34, b35, b36, b37, b38, b39, b40, b41, b42, b43, b44, b45, b46 =
            byte(bytes, at + 21, at + 46)
        record.source_endpoint = b21 * 0x100 + b22
        record.destination_endpoint = b23 * 0x100 + b24
        record.stream_id = b25 * 0x100 + b26
        record.packet_id = b27 * 0x1000000 + b28 * 0x10000 + b29 * 0x100 + b30
        record.cumulative_element = b31 * 0x1000000 + b32 * 0x10000 + b33 * 0x100 + b34
        record.credit_intervals = b35 * 0x100 + b36
        record.credit_bytes = b37 * 0x1000000 + b38 * 0x10000 + b39 * 0x100 + b40
        record.status = b41
        record.flags = b42
        record.hole_count = b43 * 0x100 + b44
        record.reserved = b45 * 0x100 + b46
        return record
    end,
}

local GROUP = {
    size = 4, scratch = {},
    {name = "format", offset = 0, size = 1,
        field = declare("uint8", "prism.group.format", "Format", base.DEC, names_of(Format))},
    {name = "flags", offset = 1, size = 1,
        field = declare("uint8", "prism.group.flags", "Flags", base.HEX)},
    {name = "elements", offset = 2, size = 2,
        field = declare("uint16", "prism.group.elements", "Elements", base.DEC)},
    read = function(bytes, at, record)
        local b1, b2, b3, b4 =
            byte(bytes, at + 1, at + 4)
        record.format = b1
        record.flags = b2
        record.elements = b3 * 0x100 + b4
        return record
    end,
}

local HOLE = {
    size = 8, scratch = {},
    {name = "hole_first", offset = 0, size = 4,
        field = declare("uint32", "prism.progress.hole_first", "Hole first", base.DEC)},
    {name = "hole_end", offset = 4, size = 4,
        field = declare("uint32", "prism.progress.hole_end", "Hole end", base.DEC)},
    read = function(bytes, at, record)
        local b1, b2, b3, b4, b5, b6, b7, b8 =
            byte(bytes, at + 1, at + 8)
        record.hole_first = b1 * 0x1000000 + b2 * 0x10000 + b3 * 0x100 + b4
        record.hole_end = b5 * 0x1000000 + b6 * 0x10000 + b7 * 0x100 + b8
        return record
    end,
}

local CONTEXT = {
    size = 48, scratch = {},
    {name = "role", offset = 0, size = 1,
        field = declare("uint8", "prism.context.role", "Role", base.DEC, names_of(Role))},
    {name = "child_count", offset = 1, size = 1,
        field = declare("uint8", "prism.context.child_count", "Child count", base.DEC)},
    {name = "result_count", offset = 2, size = 1,
        field = declare("uint8", "prism.context.result_count", "Result count", base.DEC)},
    {name = "reserved1", offset = 3, size = 1,
        field = declare("uint8", "prism.context.reserved1", "Reserved", base.HEX)},
    {name = "parent_endpoint", offset = 4, size = 2,
        field = declare("uint16", "prism.context.parent", "Parent endpoint", base.DEC)},
    {name = "original_terms", offset = 6, size = 4,
        field = declare("uint32", "prism.context.original_terms", "Original terms", base.DEC)},
    {name = "window_intervals", offset = 10, size = 2,
        field = declare("uint16", "prism.context.window_intervals", "Window intervals", base.DEC)},
    {name = "window_bytes", offset = 12, size = 4,
        field = declare("uint32", "prism.context.window_bytes", "Window bytes", base.DEC)},
    {name = "element_count", offset = 16, size = 4,
        field = declare("uint32", "prism.context.element_count", "Element count", base.DEC)},
    {name = "kulisch_bits", offset = 20, size = 2,
        field = declare("uint16", "prism.context.kulisch_bits", "Kulisch width", base.DEC)},
    {name = "mtu", offset = 22, size = 2,
        field = declare("uint16", "prism.context.mtu", "MTU", base.DEC)},
    {name = "accumulator", offset = 24, size = 1,
        field = declare("uint8", "prism.context.accumulator", "Accumulator", base.DEC, names_of(Accumulator))},
    {name = "partial_policy", offset = 25, size = 1,
        field = declare("uint8", "prism.context.partial_policy", "Partial policy", base.DEC, names_of(Format))},
    {name = "output_policy", offset = 26, size = 1,
        field = declare("uint8", "prism.context.output_policy", "Output policy", base.DEC, names_of(Format))},
    {name = "accepted_formats", offset = 27, size = 1,
        field = declare("uint8", "prism.context.accepted_formats", "Accepted formats", base.HEX),
        bits = {
            declare("bool", "prism.context.accepted_formats.int8", "INT8", 8, nil, 0x1),
            declare("bool", "prism.context.accepted_formats.fp16", "FP16", 8, nil, 0x2),
            declare("bool", "prism.context.accepted_formats.bf16", "BF16", 8, nil, 0x4),
            declare("bool", "prism.context.accepted_formats.fp32", "FP32", 8, nil, 0x8),
            declare("bool", "prism.context.accepted_formats.kulisch", "KULISCH", 8, nil, 0x10),
    }},
    {name = "collective", offset = 28, size = 1,
        field = declare("uint8", "prism.context.collective", "Collective", base.DEC, names_of(Collective))},
    {name = "reserved2", offset = 29, size = 3,
        field = declare("uint24", "prism.context.reserved2", "Reserved", base.HEX)},
    {name = "manager_mac", offset = 32, size = 6,
        field = declare("ether", "prism.context.manager_mac", "Manager MAC")},
    {name = "manager_port", offset = 38, size = 2,
        field = declare("uint16", "prism.context.manager_port", "Manager port", base.DEC)},
    {name = "maximum_terms", offset = 40, size = 4,
        field = declare("uint32", "prism.context.maximum_terms", "Maximum terms", base.DEC)},
    {name = "rank_formats", offset = 44, size = 1,
        field = declare("uint8", "prism.context.rank_formats", "Rank formats", base.HEX),
        bits = {
            declare("bool", "prism.context.rank_formats.int8", "INT8", 8, nil, 0x1),
            declare("bool", "prism.context.rank_formats.fp16", "FP16", 8, nil, 0x2),
            declare("bool", "prism.context.rank_formats.bf16", "BF16", 8, nil, 0x4),
            declare("bool", "prism.context.rank_formats.fp32", "FP32", 8, nil, 0x8),
            declare("bool", "prism.context.rank_formats.kulisch", "KULISCH", 8, nil, 0x10),
    }},
    {name = "reserved3", offset = 45, size = 3,
        field = declare("uint24", "prism.context.reserved3", "Reserved", base.HEX)},
    read = function(bytes, at, record)
        local b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12, b13, b14, b15, b16, b17, b18, b19, b20, b21, b22, b23, b24, b25, b26, b27, b28, b29, b30, b31, b32, b33, b34, b35, b36, b37, b38, b39, b40, b41, b42, b43, b44, b45, b46, b47, b48 =
            byte(bytes, at + 1, at + 48)
        record.role = b1
        record.child_count = b2
        record.result_count = b3
        record.reserved1 = b4
        record.parent_endpoint = b5 * 0x100 + b6
        record.original_terms = b7 * 0x1000000 + b8 * 0x10000 + b9 * 0x100 + b10
        record.window_intervals = b11 * 0x100 + b12
        record.window_bytes = b13 * 0x1000000 + b14 * 0x10000 + b15 * 0x100 + b16
        record.element_count = b17 * 0x1000000 + b18 * 0x10000 + b19 * 0x100 + b20
        record.kulisch_bits = b21 * 0x100 + b22
        record.mtu = b23 * 0x100 + b24
        record.accumulator = b25
        record.partial_policy = b26
        record.output_policy = b27
        record.accepted_formats = b28
        record.collective = b29
        record.reserved2 = b30 * 0x10000 + b31 * 0x100 + b32
        record.manager_port = b39 * 0x100 + b40
        record.maximum_terms = b41 * 0x1000000 + b42 * 0x10000 + b43 * 0x100 + b44
        record.rank_formats = b45
        record.reserved3 = b46 * 0x10000 + b47 * 0x100 + b48
        return record
    end,
}

local BINDING = {
    size = 24, scratch = {},
    {name = "local_endpoint", offset = 0, size = 2,
        field = declare("uint16", "prism.binding.local_endpoint", "Local endpoint", base.DEC)},
    {name = "peer_endpoint", offset = 2, size = 2,
        field = declare("uint16", "prism.binding.peer_endpoint", "Peer endpoint", base.DEC)},
    {name = "local_port", offset = 4, size = 2,
        field = declare("uint16", "prism.binding.local_port", "Local port", base.DEC)},
    {name = "peer_kind", offset = 6, size = 1,
        field = declare("uint8", "prism.binding.peer_kind", "Peer kind", base.DEC, names_of(PeerKind))},
    {name = "flags", offset = 7, size = 1,
        field = declare("uint8", "prism.binding.flags", "Flags", base.HEX),
        bits = {
            declare("bool", "prism.binding.flags.result", "RESULT", 8, nil, 0x1),
    }},
    {name = "peer_mac", offset = 8, size = 6,
        field = declare("ether", "prism.binding.peer_mac", "Peer MAC")},
    {name = "rank_id", offset = 14, size = 2,
        field = declare("uint16", "prism.binding.rank_id", "Rank ID", base.DEC)},
    {name = "original_terms", offset = 16, size = 4,
        field = declare("uint32", "prism.binding.original_terms", "Original terms", base.DEC)},
    {name = "formats", offset = 20, size = 1,
        field = declare("uint8", "prism.binding.formats", "Formats", base.HEX),
        bits = {
            declare("bool", "prism.binding.formats.int8", "INT8", 8, nil, 0x1),
            declare("bool", "prism.binding.formats.fp16", "FP16", 8, nil, 0x2),
            declare("bool", "prism.binding.formats.bf16", "BF16", 8, nil, 0x4),
            declare("bool", "prism.binding.formats.fp32", "FP32", 8, nil, 0x8),
            declare("bool", "prism.binding.formats.kulisch", "KULISCH", 8, nil, 0x10),
    }},
    {name = "reserved", offset = 21, size = 3,
        field = declare("uint24", "prism.binding.reserved", "Reserved", base.HEX)},
    read = function(bytes, at, record)
        local b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12, b13, b14, b15, b16, b17, b18, b19, b20, b21, b22, b23, b24 =
            byte(bytes, at + 1, at + 24)
        record.local_endpoint = b1 * 0x100 + b2
        record.peer_endpoint = b3 * 0x100 + b4
        record.local_port = b5 * 0x100 + b6
        record.peer_kind = b7
        record.flags = b8
        record.rank_id = b15 * 0x100 + b16
        record.original_terms = b17 * 0x1000000 + b18 * 0x10000 + b19 * 0x100 + b20
        record.formats = b21
        record.reserved = b22 * 0x10000 + b23 * 0x100 + b24
        return record
    end,
}

local PAGE = {
    size = 4, scratch = {},
    {name = "record_count", offset = 0, size = 2,
        field = declare("uint16", "prism.page.record_count", "Record count", base.DEC)},
    {name = "reserved", offset = 2, size = 2,
        field = declare("uint16", "prism.page.reserved", "Reserved", base.HEX)},
    read = function(bytes, at, record)
        local b1, b2, b3, b4 =
            byte(bytes, at + 1, at + 4)
        record.record_count = b1 * 0x100 + b2
        record.reserved = b3 * 0x100 + b4
        return record
    end,
}

local CAPABILITY = {
    size = 32, scratch = {},
    {name = "rank_format", offset = 0, size = 1,
        field = declare("uint8", "prism.capability.rank_format", "Rank format", base.DEC, names_of(Format))},
    {name = "accumulator", offset = 1, size = 1,
        field = declare("uint8", "prism.capability.accumulator", "Accumulator", base.DEC, names_of(Accumulator))},
    {name = "partial_policy", offset = 2, size = 1,
        field = declare("uint8", "prism.capability.partial_policy", "Partial policy", base.DEC, names_of(Format))},
    {name = "output_policy", offset = 3, size = 1,
        field = declare("uint8", "prism.capability.output_policy", "Output policy", base.DEC, names_of(Format))},
    {name = "maximum_terms", offset = 4, size = 4,
        field = declare("uint32", "prism.capability.maximum_terms", "Maximum terms", base.DEC)},
    {name = "maximum_elements", offset = 8, size = 4,
        field = declare("uint32", "prism.capability.maximum_elements", "Maximum elements", base.DEC)},
    {name = "maximum_kulisch_bits", offset = 12, size = 2,
        field = declare("uint16", "prism.capability.maximum_kulisch_bits", "Maximum Kulisch width", base.DEC)},
    {name = "mtus", offset = 14, size = 2,
        field = declare("uint16", "prism.capability.mtus", "MTUs", base.HEX),
        bits = {
            declare("bool", "prism.capability.mtus.mtu_576", "MTU_576", 16, nil, 0x1),
            declare("bool", "prism.capability.mtus.mtu_1500", "MTU_1500", 16, nil, 0x2),
            declare("bool", "prism.capability.mtus.mtu_9000", "MTU_9000", 16, nil, 0x4),
    }},
    {name = "window_intervals", offset = 16, size = 2,
        field = declare("uint16", "prism.capability.window_intervals", "Window intervals", base.DEC)},
    {name = "replay_depth", offset = 18, size = 2,
        field = declare("uint16", "prism.capability.replay_depth", "Replay depth", base.DEC)},
    {name = "window_bytes", offset = 20, size = 4,
        field = declare("uint32", "prism.capability.window_bytes", "Window bytes", base.DEC)},
    {name = "maximum_children", offset = 24, size = 2,
        field = declare("uint16", "prism.capability.maximum_children", "Maximum children", base.DEC)},
    {name = "maximum_bindings", offset = 26, size = 2,
        field = declare("uint16", "prism.capability.maximum_bindings", "Maximum bindings", base.DEC)},
    {name = "flags", offset = 28, size = 4,
        field = declare("uint32", "prism.capability.flags", "Flags", base.HEX),
        bits = {
            declare("bool", "prism.capability.flags.shared_port", "SHARED_PORT", 32, nil, 0x1),
            declare("bool", "prism.capability.flags.tree_roles", "TREE_ROLES", 32, nil, 0x2),
    }},
    read = function(bytes, at, record)
        local b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12, b13, b14, b15, b16, b17, b18, b19, b20, b21, b22, b23, b24, b25, b26, b27, b28, b29, b30, b31, b32 =
            byte(bytes, at + 1, at + 32)
        record.rank_format = b1
        record.accumulator = b2
        record.partial_policy = b3
        record.output_policy = b4
        record.maximum_terms = b5 * 0x1000000 + b6 * 0x10000 + b7 * 0x100 + b8
        record.maximum_elements = b9 * 0x1000000 + b10 * 0x10000 + b11 * 0x100 + b12
        record.maximum_kulisch_bits = b13 * 0x100 + b14
        record.mtus = b15 * 0x100 + b16
        record.window_intervals = b17 * 0x100 + b18
        record.replay_depth = b19 * 0x100 + b20
        record.window_bytes = b21 * 0x1000000 + b22 * 0x10000 + b23 * 0x100 + b24
        record.maximum_children = b25 * 0x100 + b26
        record.maximum_bindings = b27 * 0x100 + b28
        record.flags = b29 * 0x1000000 + b30 * 0x10000 + b31 * 0x100 + b32
        return record
    end,
}

-- The frame at hand, and adding it to the tree. One tree item costs as much as checking a whole
-- header, so only the items that Wireshark will use are added.

local format, find, floor, min, max = string.format, string.find, math.floor, math.min, math.max
-- Looking a method up on one of Wireshark's objects costs as much as calling it.
local add, set_text, range_of, offset_of = TreeItem.add, TreeItem.set_text, Tvb.range, Tvb.offset

-- The frame is bytes `start` to `stop` of `tvb`, of which the capture has those before `captured`.
local tvb, bytes, root, start, stop, captured
local top -- its protocol item, if anything asks for one
local wanted -- for a field, whether to add it; for a layer, the list of its fields to add
local broken, remarks -- the first rule that it breaks; additions to its Info column

local PLAIN_SCOPES = {
    prism = true, frame = true, eth = true, vlan = true, sll = true,
    ip = true, ipv6 = true, udp = true, vxlan = true,
}

-- Before 4.4, `tshark -T fields` claims to need every field, each element's value included. Its
-- command line says which it does need, unless a macro, column, colour, tap or script adds more.
local function fields_on_command_line()
    local file = not gui_enabled() and io.open("/proc/self/cmdline", "rb")
    if not file then return nil end
    local line = file:read("*a")
    file:close()
    local _, scripts = line:gsub("lua_script:", "")
    if not find(line, "\0%-T\0?fields\0") or find(line, "\0%-z") or find(line, "$", 1, true)
        or find(line, "color") or find(line, "_ws%.col%.[^Ii]") or scripts > 1 then
        return nil
    end
    for scope in line:gmatch("\0%-e\0?([%w_]+)") do
        if not PLAIN_SCOPES[scope] and scope ~= "_ws" then return nil end
    end
    local named = {}
    for name in line:gmatch("prism%.[%w_.]+") do named[name] = true end
    return named
end

local named_fields = fields_on_command_line()

local function wanted_parts(layer, view)
    local parts = {}
    for _, part in ipairs(layer) do
        local bits = {}
        for _, bit in ipairs(part.bits or bits) do
            if view[bit] then bits[#bits + 1] = bit end
        end
        if view[part.field] or bits[1] then parts[#parts + 1] = {part, bits} end
    end
    return parts
end

local ASK_ONCE = {
    __index = function(view, subject)
        if type(subject) == "function" then
            view[subject] = subject(view)
        elseif type(subject) == "table" then
            view[subject] = wanted_parts(subject, view)
        elseif view.named then
            view[subject] = view.named[filter_names[subject]] or false
        else
            view[subject] = view.any and root:referenced(subject)
        end
        return view[subject]
    end,
}

-- A key of `wanted` that tells whether any of a layer, or any of these other fields, is wanted.
local function any_of(layer, ...)
    local others = {...}
    return function(view)
        for _, field in ipairs(others) do
            if view[field] then return true end
        end
        return #view[layer] > 0
    end
end

local function new_view(any)
    local named = root.visible and named_fields or false
    local labels = root.visible and not named
    local view = {any = any, named = named, labels = labels, without_columns = false}
    return setmetatable(view, ASK_ONCE)
end

local function show(parent, layer, at)
    if not parent then return end
    local parts = wanted[layer]
    for index = 1, #parts do
        local part, bits = parts[index][1], parts[index][2]
        if at + part.offset + part.size > captured then return end
        local range = range_of(tvb, at + part.offset, part.size)
        local item = add(parent, part.field, range)
        for bit = 1, #bits do add(item, bits[bit], range) end
    end
end

-- Shows as much of a layer as was captured, and returns its values if that is all of it.
local function take(parent, layer, at)
    show(parent, layer, at)
    return at + layer.size <= captured and layer.read(bytes, at, {}) or nil
end

local function show_span(parent, field, at, finish)
    if parent and wanted[field] and at < finish and at < captured then
        return add(parent, field, range_of(tvb, at, min(finish, captured) - at))
    end
end

local function show_derived(field, value)
    if top and value and wanted[field] then top:add(field, value):set_generated() end
end

local function branch(parent, at, size, ...)
    if not wanted.labels or at >= captured then return parent end
    return parent:add(tvb(at, min(size, captured - at)), format(...))
end

local function add_top()
    return captured > start and add(root, protocol, range_of(tvb, start, captured - start))
        or add(root, protocol)
end

local function note(item, remark, ...)
    top = top or add_top()
    top:add_proto_expert_info(item, ...)
    remarks = remarks .. remark
end

local function report(item, rule, detail)
    note(item, format(" [%s]", rule), format("%s: %s", rule, detail))
    if wanted[FIELD.rule] then
        top:add(FIELD.rule, rule):append_text(format(" (%s)", RULES[rule])):set_generated()
    end
end

-- Only the first broken rule is reported, since the later ones mostly follow from it.
local function fault(rule, ...)
    if broken then return end
    broken = rule
    report(EXPERT.invalid, rule, format(...))
end

local function is_zero(at, finish)
    return at >= finish or not find(sub(bytes, at + 1, min(finish, captured)), "[^\0]")
end

local function has_bit(mask, bit)
    return mask % (2 * bit) >= bit
end

local SHORTEST, FCS_BYTES = SHORTEST_FRAME - ETHERNET_HEADER_BYTES, 4
local TAG_BYTES = {[ETHERNET_HEADER_BYTES + 4] = 4, [ETHERNET_HEADER_BYTES + 8] = 8}

-- Where the padding ends. VLAN tags may count towards the shortest frame, and an FCS then lies
-- where an untagged frame has padding.
local function end_of_padding(finish)
    local early = max(finish, start + SHORTEST - (TAG_BYTES[offset_of(tvb)] or 0))
    if stop == early + FCS_BYTES and not is_zero(early, stop) then return early end
    return max(finish, start + SHORTEST)
end

-- V2 and V3 for a body that ends at `finish`.
local function check_length(finish, mtu)
    if stop == finish and stop - start >= SHORTEST and stop - start <= mtu then return end
    local padded, length = end_of_padding(finish), stop - start + ETHERNET_HEADER_BYTES
    if stop < finish or (stop > padded and stop ~= padded + FCS_BYTES) then
        fault("V2", "the frame has %d bytes, but its body ends at %d",
            length, finish - start + ETHERNET_HEADER_BYTES)
    elseif not is_zero(finish, padded) then
        fault("V2", "the padding is not zero")
    elseif stop < padded and not broken then
        report(EXPERT.artefact, "V2",
            format("the frame has %d bytes, which is normal only before a card pads it", length))
    elseif stop > padded and not broken then
        report(EXPERT.artefact, "V2", "4 bytes follow the frame, which is normal only for an FCS")
    end
    if finish - start > mtu then
        fault("V3", "%d bytes after the Ethernet header exceed an MTU of %d", finish - start, mtu)
    end
end

-- Element values as numbers. Lua 5.2 has no bit operators, so all of it is arithmetic.

local NAN = tostring(0 / 0):find("-", 1, true) and -(0 / 0) or 0 / 0
local SPECIAL_VALUES = {
    [State.NAN] = NAN,
    [State.PLUS_INFINITY] = math.huge,
    [State.MINUS_INFINITY] = -math.huge,
    [State.PLUS_ZERO] = 1 / math.huge,
    [State.MINUS_ZERO] = -1 / math.huge,
}

local function native_value(native, at)
    local a, b, c, d = byte(bytes, at + 1, at + native.size)
    if not b then return a < 0x80 and a or a - 0x100 end
    local word = a + b * 0x100 + (c and c * 0x10000 + d * 0x1000000 or 0)
    local one, exponents = 2 ^ native.fraction_bits, 2 ^ native.exponent_bits
    local fraction, exponent = word % one, floor(word / one) % exponents
    local magnitude
    if exponent < exponents - 1 then
        local significand = exponent > 0 and one + fraction or fraction
        magnitude = significand / one * 2 ^ (max(exponent, 1) + 1 - exponents / 2)
    elseif fraction == 0 then
        magnitude = math.huge
    else
        return NAN
    end
    return word >= one * exponents and -magnitude or magnitude
end

-- The sign and base-256 digits of a nonzero Kulisch integer, and their lowest and highest place.
local function kulisch_digits(at, size)
    local digits = {byte(bytes, at + 2, at + size)}
    local low, high, negative = 1, #digits, digits[#digits] >= 0x80
    while digits[low] == 0 do low = low + 1 end
    if negative then
        digits[low] = 0x100 - digits[low]
        for place = low + 1, high do digits[place] = 0xFF - digits[place] end
    end
    while digits[high] == 0 do high = high - 1 end
    return negative, digits, low, high
end

-- Both halves are exact and the lower keeps a sticky bit, so their sum rounds once.
local function nearest_double(digits, low, high)
    local upper, lower = 0, 0
    for place = high, high - 3, -1 do upper = upper * 0x100 + (digits[place] or 0) end
    for place = high - 4, high - 8, -1 do lower = lower * 0x100 + (digits[place] or 0) end
    if low < high - 8 then lower = lower + 0.5 end
    return (upper * 2 ^ 40 + lower) * 2 ^ (8 * (high - 9) + UNIT_EXPONENT)
end

-- As C's %a would print it, had it enough digits.
local function hexadecimal(digits, low, high)
    local shift, carry, text = 0, 0, {}
    while digits[high] * 2 ^ shift < 0x100 do shift = shift + 1 end
    for place = low, high do
        local shifted = digits[place] * 2 ^ shift + carry
        text[high - place + 1], carry = format("%02x", shifted % 0x100), floor(shifted / 0x100)
    end
    local fraction = ("." .. table.concat(text)):gsub("%.?0*$", "")
    return format("0x1%sp%+d", fraction, 8 * high - shift + UNIT_EXPONENT)
end

local function show_value(parent, range, position, value, pattern)
    local item = add(parent, FIELD.value, range, value)
    if wanted.labels then set_text(item, format(pattern, position, value)) end
    -- To Wireshark's filters, NaN equals every number.
    if value ~= value then add(item, FIELD.nan, range, position % 2 ^ 32):set_generated() end
    return item
end

local function show_kulisch(parent, at, size, position)
    local state = byte(bytes, at + 1)
    local value, exact = SPECIAL_VALUES[state] or NAN, nil
    if state == State.FINITE and not is_zero(at + 1, at + size) then
        local negative, digits, low, high = kulisch_digits(at, size)
        value = (negative and -1 or 1) * nearest_double(digits, low, high)
        exact = wanted[FIELD.exact] and (negative and "-" or "") .. hexadecimal(digits, low, high)
    end
    local range = range_of(tvb, at, size)
    local item = show_value(parent, range, position, value, "Element %d: %.17g")
    show_span(item, FIELD.state, at, at + 1)
    if wanted[FIELD.exact] then add(item, FIELD.exact, range, exact or format("%g", value)) end
end

local function show_values(parent, native, at, finish, size, position)
    for offset = at, min(finish, captured) - size, size do
        if native then
            local value = native_value(native, offset)
            show_value(parent, range_of(tvb, offset, size), position, value, "Element %d: %.9g")
        else
            show_kulisch(parent, offset, size, position)
        end
        position = position + 1
    end
end

-- What is wrong with the first Kulisch element that breaks V20, if one does.
local function kulisch_fault(at, finish, size, width)
    local zero, limit = string.rep("\0", size - 1), 2 ^ ((width - 1) % 8)
    local bytes, finite, last_state = bytes, State.FINITE, State.MINUS_ZERO
    for offset = at, min(finish, captured) - size, size do
        local state = byte(bytes, offset + 1)
        if state > last_state then return format("Kulisch state %d is not assigned", state) end
        if (sub(bytes, offset + 2, offset + size) == zero) == (state == finite) then
            return "a Kulisch integer must be nonzero in state 0, and only there"
        end
        if limit < 0x80 then
            local highest = byte(bytes, offset + size)
            if highest >= limit and highest < 0x100 - limit then
                return format("a Kulisch integer is wider than %d bits", width)
            end
        end
    end
end

-- What frames say about each other. It is gathered in Wireshark's first pass, which is in order,
-- and kept for later visits, which are not. A frame that breaks a rule leaves no trace.
-- Little is kept for each frame, because a large heap makes Lua's garbage slow to free.

local operations, original_of, request_of, response_of
-- The frame at hand. Its `id` is its number, plus a fraction if it is not first in its datagram.
local id, is_new, source, destination, operation, context_in_force

local function forget()
    operations, original_of, request_of, response_of = {}, {}, {}, {}
end
forget()

-- An epoch holds the contexts that were in force after frame `from`: by node, and any one of them.
local function operation_of(key)
    if not operations[key] then
        local epoch = {from = 0, at = {}}
        operations[key] = {epoch = epoch, epochs = {epoch}, streams = {}, requests = {}}
    end
    return operations[key]
end

-- The last entry of a list that is sorted by `from` that starts at or before `place`.
local function entry_at(list, place)
    local low, high = 0, #list
    while low < high do
        local middle = floor((low + high + 1) / 2)
        if list[middle].from <= place then low = middle else high = middle - 1 end
    end
    return list[low]
end

-- The receiver's context, or for a rank that of any node: all agree on W, N and the MTU.
local function staged_context()
    local epoch = is_new and operation.epoch or entry_at(operation.epochs, id)
    context_in_force = epoch.at[destination] or epoch.any
    return context_in_force
end

local function open_epoch(node, context, any)
    local epoch = {from = id, at = {}, any = any}
    for other, installed in pairs(operation.epoch.at) do epoch.at[other] = installed end
    epoch.at[node] = context
    operation.epoch, operation.epochs[#operation.epochs + 1] = epoch, epoch
end

-- Returns what takes the context back, for when the node refuses it.
local function install(context)
    local node, before = destination or "", operation.epoch
    context.id, context.node = id, destination
    open_epoch(node, context, context)
    return function()
        local any = operation.epoch.any
        if any == context then any = before.any end
        open_epoch(node, before.at[node], any)
    end
end

local function link(request)
    request_of[id], response_of[request] = request, response_of[request] or id
end

-- Endpoints are unique only within a device, so a stream's name needs its sender's address too.
-- Its frames are kept as runs, in which packet ID, frame id and last element all rise evenly.
local function stream_from(sender, sender_endpoint, receiver_endpoint)
    local streams, name = operation.streams[sender], sender_endpoint * 0x10000 + receiver_endpoint
    if not streams then
        streams = {}
        operation.streams[sender] = streams
    end
    if not streams[name] then
        streams[name] = {runs = {}, runs_covered = 0, in_order = {}, stragglers = {}, highest = -1}
    end
    return streams[name]
end

local function latest_copy(stream, packet)
    local run = entry_at(stream.in_order, packet)
    return stream.stragglers[packet]
        or run and packet < run.from + run.count and run.id + (packet - run.from) * run.id_step
end

local function extends(run, packet, reach)
    local count = run.count
    if packet ~= run.from + count then return false end
    if count == 1 then run.id_step, run.reach_step = id - run.id, reach - run.reach end
    return id == run.id + count * run.id_step and reach == run.reach + count * run.reach_step
end

-- Linux cooked captures have no destination, and show some frames twice: they get no links.
local function record_stream(header)
    if broken or not is_new or not destination then return end
    local stream = stream_from(source, header.source_endpoint, header.destination_endpoint)
    local packet, reach = header.packet_id, header.first_element + header.element_count
    local run, in_order = stream.open_run, packet > stream.highest
    if in_order and run and extends(run, packet, reach) then
        run.count, stream.highest = run.count + 1, packet
        return
    end
    run = {
        from = packet, count = 1, covered = 0, id = id, id_step = 0, reach = reach, reach_step = 0,
    }
    stream.runs[#stream.runs + 1], stream.open_run = run, in_order and run
    if in_order then
        stream.in_order[#stream.in_order + 1], stream.highest = run, packet
    else
        local earlier = latest_copy(stream, packet)
        original_of[id], stream.stragglers[packet] = earlier and original_of[earlier] or earlier, id
    end
end

-- PROGRESS answers the frame that it names, and all that its watermark covers.
local function record_progress(header)
    if broken or not is_new or not destination then return end
    local stream = stream_from(destination, header.destination_endpoint, header.source_endpoint)
    local named = latest_copy(stream, header.packet_id)
    if named then link(named) end
    for index = stream.runs_covered + 1, #stream.runs do
        local run = stream.runs[index]
        stream.runs_covered = index - 1
        for place = run.covered, run.count - 1 do
            if run.reach + place * run.reach_step > header.cumulative_element then return end
            local sent = run.id + place * run.id_step
            response_of[sent], run.covered = response_of[sent] or id, place + 1
        end
    end
end

local function record_answer(header)
    local request = operation.requests[source .. header.transaction_id]
    if not request then return end
    link(request.id)
    if request.undo and header.control_status ~= ControlStatus.OK then request.undo() end
    request.undo = nil
end

local function record_control(header, context)
    if broken or not is_new then return end
    local command = header.control_command
    if command == Command.ACK or command == Command.CAPS_RESPONSE then
        return destination and record_answer(header)
    end
    -- A replayed capture stages a key again after its end.
    if context and operation.ended then operation.streams, operation.requests = {}, {} end
    operation.ended =
        not context and (operation.ended or command == Command.RELEASE or command == Command.ABORT)
    local name = (destination or "") .. header.transaction_id
    if command == Command.COMPLETE then name = source .. name end
    local earlier = operation.requests[name]
    local body = sub(bytes, start + PREFIX.size + 1, min(captured, stop))
    if destination and earlier and earlier.body == body then
        original_of[id], earlier.id = original_of[earlier.id] or earlier.id, id
    else
        operation.requests[name] = {id = id, body = body, undo = context and install(context)}
    end
end

local function show_link(field, other)
    if other then show_derived(field, floor(other)) end
end

local LINKS = any_of({}, FIELD.original, FIELD.response_to, FIELD.response_in, FIELD.stage_in)

local function show_history()
    if original_of[id] then note(EXPERT.retransmission, " [Retransmission]") end
    if not top or not wanted[LINKS] then return end
    show_link(FIELD.original, original_of[id])
    show_link(FIELD.response_to, request_of[id])
    show_link(FIELD.response_in, response_of[id])
    show_link(FIELD.stage_in, context_in_force and context_in_force.id)
end

-- DATA, RESULT and PROGRESS.

local CLASS_NAMES, FORMAT_NAMES = names_of(Opcode), names_of(Format)
local PROGRESS_NAMES, STREAM_FLAGS = names_of(ProgressStatus), sum_of(StreamFlag)
local fallback_width, fallback_mtu, list_values -- the preferences

local VALUE_ITEMS = any_of({}, FIELD.value, FIELD.nan, FIELD.exact, FIELD.state)
local GROUP_ITEMS = any_of(GROUP, FIELD.values, FIELD.group_padding, FIELD.width, VALUE_ITEMS)

-- Shows the group at `at`. Returns where it ends, its element count, and its breach of V20 if any.
local function dissect_group(at, finish, position, context, accepted)
    if at + GROUP.size > captured then return show(top, GROUP, at) end
    local group = GROUP.read(bytes, at, GROUP.scratch)
    local count, native = group.elements, NATIVE[group.format]
    local width = not native and (context and context.kulisch_bits or fallback_width)
    local is_kulisch = group.format == Format.KULISCH and width >= NARROWEST and width <= WIDEST
    local size = native and native.size or is_kulisch and 1 + floor((width + 7) / 8) or 0
    local values = at + GROUP.size
    local values_end = values + count * size
    local group_end = values_end + -(count * size) % 4
    local advice = is_kulisch and not context
        and format(" (with no STAGE in the capture, W is the preference: %d)", width) or ""

    if top and wanted[GROUP_ITEMS] then
        local name = FORMAT_NAMES[group.format] or "unknown"
        local tree = branch(top, at, min(group_end, finish) - at, "Group: %d x %s", count, name)
        show(tree, GROUP, at)
        local item = show_span(tree, FIELD.values, values, min(values_end, finish)) or tree
        if list_values and size > 0 and wanted[VALUE_ITEMS] then
            show_values(item, native, values, min(values_end, finish), size, position)
        end
        show_span(tree, FIELD.group_padding, values_end, min(group_end, finish))
        show_derived(FIELD.width, is_kulisch and width)
    end

    if group.flags ~= 0 then fault("V4", "the reserved byte of a group is not zero") end
    if size == 0 and group.format == Format.KULISCH then
        return fault("V20", "a Kulisch width of %d is outside %d to %d", width, NARROWEST, WIDEST)
    elseif size == 0 or count == 0 then
        return fault("V18", "a group has %d values of format 0x%02x", count, group.format)
    elseif group_end > finish then
        return fault("V18", "a group runs past the end of the body%s", advice)
    elseif values_end < group_end and not is_zero(values_end, group_end) then
        fault("V18", "the padding of a group is not zero%s", advice)
    end
    if accepted ~= ANY_FORMAT and not has_bit(accepted, native and native.mask or FormatBit.KULISCH) then
        return group_end, count, "V24", "the binding takes no " .. FORMAT_NAMES[group.format]
    end
    local detail = is_kulisch and kulisch_fault(values, values_end, size, width)
    return group_end, count, detail and "V20", detail and detail .. advice
end

local function dissect_groups(header, finish, context, accepted)
    local at, elements, value_rule, value_detail = start + STREAM.size, 0, nil, nil
    for number = 0, header.group_count - 1 do
        if at + GROUP.size > finish then
            fault("V19", "the body ends after %d of %d groups", number, header.group_count)
            break
        end
        local group_end, count, rule, detail =
            dissect_group(at, finish, header.first_element + elements, context, accepted)
        if not group_end then return end
        at, elements = group_end, elements + count
        if rule and not value_rule then value_rule, value_detail = rule, detail end
    end
    if at < finish then
        show_span(top, FIELD.unknown, at, finish)
        fault("V19", "%d bytes of the body belong to no group", finish - at)
    elseif elements ~= header.element_count then
        fault("V19", "the groups hold %d elements, not %d", elements, header.element_count)
    elseif value_rule then
        fault(value_rule, "%s", value_detail)
    end
end

-- V22, V23 and V25. `bindings` is nil unless the receiver's own STAGE was captured whole.
local function check_against_context(opcode, header, context, bindings)
    local binding = bindings and bindings[header.destination_endpoint]
    if header.stream_id ~= header.destination_endpoint then
        fault("V22", "stream ID %d is not the destination endpoint", header.stream_id)
    elseif bindings and not binding then
        fault("V22", "the receiver has no endpoint %d", header.destination_endpoint)
    elseif not binding then -- A rank: no frame describes it.
    elseif binding.peer_endpoint ~= header.source_endpoint or binding.peer_mac ~= source then
        fault("V22", "endpoint %d is bound to endpoint %d of %s",
            binding.local_endpoint, binding.peer_endpoint, binding.peer_mac)
    elseif (opcode == Opcode.RESULT) ~= (binding.local_endpoint == context.parent_endpoint)
        or (opcode == Opcode.RESULT and binding.flags == 0) then
        fault("V23", "endpoint %d takes no %s", binding.local_endpoint, CLASS_NAMES[opcode])
    end
    local reach, length = header.first_element + header.element_count, context.element_count
    local last = header.flags == StreamFlag.LAST
    if header.element_count > 0 and (reach > length or last ~= (reach == length)) then
        fault("V25", "the frame ends at element %d of %d, %s LAST",
            reach, length, last and "with" or "without")
    end
end

local function dissect_stream(header, finish, opcode)
    local count, groups, flags = header.element_count, header.group_count, header.flags
    local void = flags > StreamFlag.LAST and has_bit(flags, StreamFlag.ACCUMULATION_INEXACT)
    if header.reserved ~= 0 or flags > STREAM_FLAGS then
        fault("V4", "the frame has a reserved byte or an unassigned flag set")
    elseif void and (flags ~= STREAM_FLAGS or count + groups + header.body_bytes > 0) then
        fault("V16", "ACCUMULATION_INEXACT must have LAST and no body")
    elseif not void and (count == 0 or groups == 0) then
        fault("V16", "the frame has %d elements in %d groups", count, groups)
    elseif header.first_element + count > 2 ^ 32 then
        fault("V17", "the elements end at %d", header.first_element + count)
    end
    local context = staged_context()
    local bindings = context and destination and context.node == destination and context.bindings
    local binding = bindings and bindings[header.destination_endpoint]
    check_length(finish, context and context.mtu or fallback_mtu)
    dissect_groups(header, finish, context, binding and binding.formats or ANY_FORMAT)
    if context then check_against_context(opcode, header, context, bindings) end
    if void and not broken then note(EXPERT.voided, "") end
    record_stream(header)
end

local pattern_of, pattern -- most frames' Info differs from the one before it only in their place

local function describe_stream(header, opcode)
    local count, groups, flags = header.element_count, header.group_count, header.flags
    local shape = ((count * 0x100 + groups) * 0x100 + flags) * 0x100 + opcode
    if shape ~= pattern_of then
        local void = has_bit(flags, StreamFlag.ACCUMULATION_INEXACT)
        pattern_of, pattern = shape, format("%s packet=%%d first=%%d count=%d groups=%d%s",
            CLASS_NAMES[opcode], count, groups, void and " ACCUMULATION_INEXACT" or "")
    end
    return format(pattern, header.packet_id, header.first_element)
end

local function dissect_holes(finish)
    local first, stop = 0, 0
    for at = start + PROGRESS.size, min(finish, captured) - 1, HOLE.size do
        local hole = take(branch(top, at, HOLE.size, "Hole"), HOLE, at)
        if not hole then return end
        if hole.hole_first >= hole.hole_end then
            fault("V26", "the hole from %d to %d is empty", hole.hole_first, hole.hole_end)
        elseif hole.hole_first < first or (hole.hole_first == first and hole.hole_end < stop) then
            fault("V26", "the holes are not sorted")
        end
        first, stop = hole.hole_first, hole.hole_end
    end
end

local function dissect_progress(header, finish)
    local context, status = staged_context(), header.status
    check_length(finish, context and context.mtu or fallback_mtu)
    if header.reserved ~= 0 or header.flags > ProgressFlag.COMPLETE then
        fault("V4", "PROGRESS has a reserved byte or an unassigned flag set")
    elseif not PROGRESS_NAMES[status] then
        fault("V26", "status %d is not assigned", status)
    elseif header.hole_count > MOST_HOLES then
        fault("V26", "there are %d holes, more than %d", header.hole_count, MOST_HOLES)
    end
    dissect_holes(finish)
    if status == ProgressStatus.REJECTED then
        note(EXPERT.refused, " [REJECTED]")
    elseif status ~= ProgressStatus.ACCEPTED and PROGRESS_NAMES[status] then
        remarks = format("%s [%s]", remarks, PROGRESS_NAMES[status])
    end
    record_progress(header)
end

local function describe_progress(header)
    return format("PROGRESS packet=%d cumulative=%d", header.packet_id, header.cumulative_element)
end

-- CONTROL, with the context record and capability pages.

local COMMAND_NAMES, STATUS_NAMES = names_of(Command), names_of(ControlStatus)
local ROLE_NAMES, COLLECTIVE_NAMES = names_of(Role), names_of(Collective)
local ACCUMULATOR_NAMES, PEER_NAMES = names_of(Accumulator), names_of(PeerKind)
local ENDPOINT_BYTES = 2

local function part_named(layer, name)
    for _, part in ipairs(layer) do
        if part.name == name then return part end
    end
end

local function check_policies(rule, record)
    if not ACCUMULATOR_NAMES[record.accumulator] then
        fault(rule, "accumulator 0x%02x is not assigned", record.accumulator)
    elseif not FORMAT_NAMES[record.partial_policy] or not FORMAT_NAMES[record.output_policy] then
        fault(rule, "the partial or output policy is not assigned")
    end
end

local function check_context(context)
    if context.reserved1 + context.reserved2 + context.reserved3 > 0 then
        fault("V4", "a reserved byte of the context is not zero")
    elseif max(context.accepted_formats, context.rank_formats) > ANY_FORMAT then
        fault("V4", "a format mask of the context has an unassigned bit")
    end
    check_policies("V10", context)
    if not ROLE_NAMES[context.role] or not COLLECTIVE_NAMES[context.collective] then
        fault("V10", "role %d or collective %d is unknown", context.role, context.collective)
    elseif context.maximum_terms == 0 then
        fault("V10", "the term bound is 0")
    elseif min(context.accepted_formats, context.rank_formats) == 0
        or context.rank_formats > NATIVE_MASK then
        fault("V10", "a format mask is empty, or the rank mask is not native")
    end
end

local function check_binding(binding)
    local endpoint, is_rank = binding.local_endpoint, binding.peer_kind == PeerKind.RANK
    local one_native = false
    for _, native in pairs(NATIVE) do one_native = one_native or binding.formats == native.mask end
    if binding.reserved > 0 or binding.flags > BindingFlag.RESULT
        or binding.formats > ANY_FORMAT then
        fault("V4", "binding %d has a reserved byte or an unassigned bit set", endpoint)
    elseif not PEER_NAMES[binding.peer_kind] then
        fault("V10", "binding %d has peer kind %d", endpoint, binding.peer_kind)
    elseif endpoint == NO_ID or binding.peer_endpoint == NO_ID or binding.formats == 0 then
        fault("V12", "binding %d has endpoint 0xffff or accepts no format", endpoint)
    elseif is_rank == (binding.rank_id == NO_ID) then
        fault("V13", "binding %d must have a rank ID exactly if its peer is a rank", endpoint)
    elseif is_rank and (binding.original_terms ~= 1 or not one_native) then
        fault("V13", "binding %d is a rank, so needs one term and one native format", endpoint)
    end
end

local function check_endpoint_lists(context, children, results, bindings)
    local seen, flagged, parents = {}, {}, #bindings - #children
    for index, endpoint in ipairs(children) do
        local binding = bindings[parents + index]
        if seen[endpoint] then fault("V11", "child endpoint %d repeats", endpoint) end
        if binding.local_endpoint ~= endpoint then
            fault("V11", "the bindings are not in the order of the child list")
        end
        seen[endpoint] = true
        if binding.flags > 0 then flagged[#flagged + 1] = endpoint end
    end
    if parents > 0 and bindings[1].local_endpoint ~= context.parent_endpoint then
        fault("V11", "the first binding is not the parent's")
    elseif table.concat(flagged, " ") ~= table.concat(results, " ") then
        fault("V11", "the result list is not the children with the result flag")
    end
end

local function take_endpoints(tree, field, at, count, finish)
    local endpoints = {}
    for offset = at, min(at + count * ENDPOINT_BYTES, finish) - ENDPOINT_BYTES, ENDPOINT_BYTES do
        show_span(tree, field, offset, offset + ENDPOINT_BYTES)
        endpoints[#endpoints + 1] = tvb(offset, ENDPOINT_BYTES):uint()
    end
    return endpoints, at + count * ENDPOINT_BYTES
end

local function address_at(at)
    return tostring(tvb(at, 6):ether())
end

local function take_bindings(tree, at, finish)
    local bindings = {}
    for offset = at, finish - BINDING.size, BINDING.size do
        local binding = BINDING.read(bytes, offset, {})
        local peer = binding.rank_id == NO_ID and "a node" or format("rank %d", binding.rank_id)
        local label = format("Binding: endpoint %d, to %s", binding.local_endpoint, peer)
        show(branch(tree, offset, BINDING.size, label), BINDING, offset)
        binding.peer_mac = address_at(offset + part_named(BINDING, "peer_mac").offset)
        check_binding(binding)
        bindings[#bindings + 1] = binding
    end
    return bindings
end

local function dissect_context(body, finish)
    local tree = branch(top, body, finish - body, "Context")
    local context = take(tree, CONTEXT, body)
    if not context then return end
    local present = min(finish, captured)
    local children, at =
        take_endpoints(tree, FIELD.child, body + CONTEXT.size, context.child_count, present)
    local results, first_binding =
        take_endpoints(tree, FIELD.result, at, context.result_count, present)
    local binding_count = context.child_count + (context.parent_endpoint == NO_ID and 0 or 1)
    local needed = first_binding + binding_count * BINDING.size - body
    if context.child_count == 0 then
        fault("V9", "the context has no children")
    elseif needed ~= finish - body then
        fault("V9", "the context has %d bytes, but its counts need %d", finish - body, needed)
    end
    check_context(context)
    local bindings = take_bindings(tree, first_binding, present)
    if not broken and #bindings == binding_count then
        check_endpoint_lists(context, children, results, bindings)
        context.bindings = {}
        for _, binding in ipairs(bindings) do context.bindings[binding.local_endpoint] = binding end
    end
    -- A node refuses these, but its ACK may not be in the capture.
    if context.mtu < SMALLEST_MTU or context.mtu > LARGEST_MTU then context.mtu = fallback_mtu end
    if context.kulisch_bits < NARROWEST or context.kulisch_bits > WIDEST then
        context.kulisch_bits = fallback_width
    end
    return context
end

local function check_capability(record, page)
    if page.reserved > 0 or record.mtus > sum_of(MtuBit)
        or record.flags > sum_of(CapabilityFlag) then
        fault("V4", "the page has a reserved byte or an unassigned bit set")
    end
    check_policies("V15", record)
    if not NATIVE[record.rank_format] then
        fault("V15", "rank format 0x%02x is not native", record.rank_format)
    end
    for _, part in ipairs(CAPABILITY) do
        if record[part.name] == 0 and part.name ~= "flags" then
            fault("V15", "%s is 0", part.name)
        end
    end
    if record.replay_depth > record.window_intervals then
        fault("V15", "the replay depth exceeds the window intervals")
    end
end

local function dissect_page(body, finish)
    local tree = branch(top, body, finish - body, "Capability page")
    if finish < body + PAGE.size then return fault("V14", "the page has no count") end
    local page = take(tree, PAGE, body)
    if not page then return end
    if page.record_count == 0
        or finish ~= body + PAGE.size + page.record_count * CAPABILITY.size then
        fault("V14", "a page of %d bytes declares %d records", finish - body, page.record_count)
    end
    local tuples, first_limits, clash = {}, nil, nil
    for at = body + PAGE.size, min(finish, captured) - CAPABILITY.size, CAPABILITY.size do
        local record = CAPABILITY.read(bytes, at, {})
        local tuple = format("%s, %s, partial %s, output %s",
            FORMAT_NAMES[record.rank_format] or "?", ACCUMULATOR_NAMES[record.accumulator] or "?",
            FORMAT_NAMES[record.partial_policy] or "?", FORMAT_NAMES[record.output_policy] or "?")
        local limits = table.concat({record.window_intervals, record.window_bytes,
            record.maximum_children, record.maximum_bindings, record.flags}, " ")
        show(branch(tree, at, CAPABILITY.size, "Capability: %s", tuple), CAPABILITY, at)
        check_capability(record, page)
        if tuples[tuple] then clash = "a capability tuple is listed twice" end
        first_limits, tuples[tuple] = first_limits or limits, true
        if limits ~= first_limits then clash = "the records disagree on the node-wide limits" end
    end
    if clash then fault("V14", clash) end
end

local function dissect_control(header, finish)
    local command, status, length = header.control_command, header.control_status, header.body_bytes
    local name, paged = COMMAND_NAMES[command], command == Command.CAPS_RESPONSE
    local body, context = start + CONTROL.size, nil
    check_length(finish, fallback_mtu)
    if not name then
        fault("V5", "command %d is not assigned", command)
    elseif header.fragment_index >= header.fragment_count
        or (header.fragment_count > 1 and not paged) then
        fault("V6", "%s is fragment %d of %d", name, header.fragment_index, header.fragment_count)
    end
    if paged then
        dissect_page(body, finish)
    elseif command == Command.STAGE and length >= CONTEXT.size then
        context = dissect_context(body, finish)
    elseif command == Command.STAGE or length > 0 then
        show_span(top, FIELD.unknown, body, finish)
        fault("V7", "%s has a body of %d bytes", name or "the command", length)
    end
    if command == Command.ACK and status ~= ControlStatus.OK then
        note(EXPERT.refused, format(" [%s]", STATUS_NAMES[status] or status))
    elseif command == Command.ABORT and not broken then
        note(EXPERT.voided, "")
    end
    record_control(header, context)
end

local function describe_control(header)
    return "CONTROL " .. (COMMAND_NAMES[header.control_command] or header.control_command)
end

-- From a packet to its frames, and registration.

local CLASSES = {
    [Opcode.CONTROL] = {layer = CONTROL, dissect = dissect_control, describe = describe_control},
    [Opcode.DATA] = {layer = STREAM, dissect = dissect_stream, describe = describe_stream},
    [Opcode.RESULT] = {layer = STREAM, dissect = dissect_stream, describe = describe_stream},
    [Opcode.PROGRESS] = {
        layer = PROGRESS, dissect = dissect_progress, describe = describe_progress,
    },
}
local VXLAN_PORT, VXLAN_BYTES, VXLAN_FLAGS = 4789, 8, 0x08
local UDP_PORTS = 3 -- of pinfo.port_type
local TUNNEL_BYTES = VXLAN_BYTES + ETHERNET_HEADER_BYTES
local ETHERTYPE_BYTES = string.char(floor(ETHERTYPE / 0x100), ETHERTYPE % 0x100)
local STEP = 2 ^ -12 -- between the ids of a datagram's frames, of which there are under 1,000
local IS_GUI = gui_enabled()
local raw, reported_length = Tvb.raw, Tvb.reported_len
local handle, first_pass_view

local function is_tunnelled_frame(data, at)
    return byte(data, at + 1) == VXLAN_FLAGS
        and sub(data, at + TUNNEL_BYTES - 1, at + TUNNEL_BYTES) == ETHERTYPE_BYTES
end

local function dissect_unknown(version, opcode)
    if version and version ~= VERSION then
        fault("V1", "the version is 0x%02x", version)
    elseif opcode and not CLASSES[opcode] then
        fault("V1", "class %d is not assigned", opcode)
    elseif captured == stop or stop - start < SHORTEST then
        fault("V2", "the frame has only %d bytes", stop - start + ETHERNET_HEADER_BYTES)
    end
end

local function dissect_frame(pinfo)
    local version, opcode = byte(bytes, start + 1, start + 2)
    local class = version == VERSION and CLASSES[opcode]
    local layer = class and class.layer
    local header = layer and start + layer.size <= captured
        and layer.read(bytes, start, layer.scratch)
    local finish = header
        and start + layer.size + (header.body_bytes or header.hole_count * HOLE.size)
    if header and finish < stop then
        -- Segmentation offload leaves many VXLAN packets in one captured datagram.
        local padded = max(finish, start + SHORTEST)
        if stop > padded and pinfo.port_type == UDP_PORTS and is_tunnelled_frame(bytes, padded) then
            stop, captured = padded, padded
        end
    end
    top, broken, remarks, context_in_force = wanted.any and add_top() or nil, nil, "", nil
    if top then show(top, PREFIX, start) end
    if top and layer then show(top, layer, start) end
    if header then
        operation = operation_of(sub(bytes, start + KEY_OFFSET + 1, start + PREFIX.size))
        class.dissect(header, finish, opcode)
        if finish < stop then show_span(top, FIELD.padding, finish, stop) end
        show_history()
    else
        dissect_unknown(version, opcode)
    end
    if captured < stop then note(EXPERT.cut, " [Cut short]") end
    if wanted.without_columns and not wanted.labels then return end
    local info = header and class.describe(header, opcode)
        or class and CLASS_NAMES[opcode] or "Unknown"
    if wanted.labels then top:append_text(", " .. info) end
    return remarks == "" and info or info .. remarks
end

local function choose_view(pinfo, first_pass)
    -- Only outside the GUI is it certain that one filter holds for the whole of the first pass.
    if first_pass and first_pass_view then return first_pass_view end
    local view = new_view(root:referenced(handle))
    if first_pass and not IS_GUI then
        first_pass_view = view
        -- A column that does not exist reads as its own name.
        view.without_columns = tostring(pinfo.cols.protocol) .. tostring(pinfo.cols.info)
            == "(protocol)(info)"
    end
    return view
end

function protocol.dissector(packet, pinfo, tree)
    local first_pass, length = not pinfo.visited, reported_length(packet)
    tvb, root, bytes = packet, tree, raw(packet)
    id, start, stop, captured = pinfo.number, 0, length, #bytes
    source, destination = tostring(pinfo.dl_src), tostring(pinfo.dl_dst)
    if destination == "" or destination == "NONE" then destination = nil end
    wanted = choose_view(pinfo, first_pass)
    -- What ICMP quotes is no new frame. Only a tunnelled one can be quoted.
    is_new = first_pass and not (offset_of(packet) > TUNNEL_BYTES and pinfo.in_error_pkt)
    local info, more = dissect_frame(pinfo), 0
    while stop < length do
        local ethernet = stop + VXLAN_BYTES
        destination, source = address_at(ethernet), address_at(ethernet + 6)
        id, start, stop, captured = id + STEP, stop + TUNNEL_BYTES, length, #bytes
        dissect_frame(pinfo)
        more = more + 1
    end
    if wanted.without_columns then return end
    local columns = pinfo.cols
    columns.protocol = "PRISM"
    columns.info = more > 0 and format("%s and %d more", info, more) or info
end

function protocol.init()
    local prefs = protocol.prefs
    fallback_width, fallback_mtu, list_values = prefs.kulisch_bits, prefs.mtu, prefs.values
    first_pass_view = nil
    forget()
end

local function values_in(map)
    local list = {}
    for _, value in pairs(map) do list[#list + 1] = value end
    return list
end

protocol.fields, protocol.experts = values_in(fields), values_in(EXPERT)
DissectorTable.get("ethertype"):add(ETHERTYPE, protocol)
handle = DissectorTable.get("ethertype"):get_dissector(ETHERTYPE)

-- Wireshark expects VXLAN on port 4789, but a cluster on one host needs a port for each member.
local vxlan = DissectorTable.get("udp.port"):get_dissector(VXLAN_PORT)
protocol:register_heuristic("udp", function(packet, pinfo, tree)
    local found = packet:len() > TUNNEL_BYTES and is_tunnelled_frame(packet:raw(0, TUNNEL_BYTES), 0)
    if found then vxlan:call(packet, pinfo, tree) end
    return found
end)
