import select
import threading
from contextlib import closing, contextmanager

from prism.capture.target import lone_switch
from prism.cluster.member import Member
from prism.cluster.spec import SwitchSpec
from prism.links import open_link
from prism.wire.codes import MANAGER_MAC, NODE_MAC, mac_bytes


@contextmanager
def serving(kind, profile, listen="", mac=NODE_MAC, manager=MANAGER_MAC):
    """A switch in a thread of this process, for the command to reach from another."""
    with closing(open_link(kind, listen)) as link:
        spec = SwitchSpec(mac_bytes(mac), profile=profile)
        member = Member(lone_switch(kind, spec, mac_bytes(manager))(link), link)
        stop = threading.Event()

        def serve():
            while not stop.is_set():
                select.select([link], [], [], 0.002)
                member.turn(read_link=True)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield member
        finally:
            stop.set()
            thread.join()
