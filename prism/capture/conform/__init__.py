"""A conformance suite for PRISM switches. It plays the manager, the ranks and other switches.

Nothing here asks our own switch or accumulator what is right: statuses are written out from the
specification in `cases`, and sums come from `oracle`.
"""
