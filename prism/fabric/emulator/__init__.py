"""The mesh, cycle by cycle.

A cycle is a fixed series of NumPy operations over the queues that hold something, so no Python
statement runs for each data wavelet, and a router that nothing has reached does not exist.

    core --write--> outbox --> router FIFO --> ... --> router FIFO --> inbox --read--> core

`queues` stores all three kinds of queue alike. `routers` moves wavelets between them, by the
settings in `switches`. `cores` runs programs. Each decides from the state at the start of the
cycle, and `mesh` has both decide before either acts. While every cycle is like the last, `streams`
acts for many at once.
"""
