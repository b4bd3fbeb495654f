"""The switch, rank and manager as state machines with no I/O and no clock."""
