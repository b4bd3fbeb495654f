"""What each validity rule requires. A `FrameError` names the rule that a frame breaks.

V1-V7, V16-V20 and V26 are checked in `frames`, V9-V15 in `context`, and those that need an
installed context (V8, V21-V25) in `prism.protocol`.
"""

RULES = {
    "V1": "The EtherType is 0x88B5, the version 0x20 and the class 1 to 4",
    "V2": "The frame ends with its body, or is padded with zeros to exactly 60 bytes",
    "V3": "The frame fits the MTU",
    "V4": "Reserved bytes and unassigned bits are zero",
    "V5": "The command is assigned",
    "V6": "Only CAPS_RESPONSE is fragmented, with an index below the count",
    "V7": "Only STAGE and CAPS_RESPONSE have a body, and a STAGE holds a whole context",
    "V8": "CONTROL reaches a node from its manager, between control endpoints, with status 0",
    "V9": "A context has children, and its length follows from its counts",
    "V10": "A context's code points are assigned, and its term bound and masks are usable",
    "V11": "A context's endpoint lists agree with its bindings",
    "V12": "A binding has two endpoints and accepts some format",
    "V13": "A rank binding has a rank ID, one term and one native format; a node has no rank ID",
    "V14": "A capability page is whole, repeats no tuple, and agrees on node-wide limits",
    "V15": "A capability has assigned code points and usable limits",
    "V16": "ACCUMULATION_INEXACT is empty and LAST; any other frame has groups and elements",
    "V17": "The elements end at or before 2^32",
    "V18": "A group has a concrete format, values and zero padding, and lies inside the body",
    "V19": "The groups fill the body and add up to the element count",
    "V20": "A Kulisch element's state agrees with its integer, which fits the width",
    "V21": "The key names a committed context, and the frame is addressed to the receiver",
    "V22": "The endpoints, stream ID, source MAC and arrival port match a binding",
    "V23": "DATA comes from a child, and RESULT from a parent that has the result flag",
    "V24": "Every group's format is one that the binding accepts",
    "V25": "The frame ends inside the vector, and has LAST exactly when it ends the vector",
    "V26": "A PROGRESS status is assigned, and its holes are few, nonempty and sorted",
}
