"""Succeeds if the manager answers 200 for a path. It imports little, since it runs so often."""

import os
import socket
import sys

host, _, port = os.environ["PRISM_MANAGER"].removeprefix("http://").partition(":")
try:
    with socket.create_connection((host, int(port)), timeout=2) as connection:
        connection.sendall(f"GET {sys.argv[1]} HTTP/1.0\r\n\r\n".encode())
        answer = connection.makefile().read()
except OSError as error:
    sys.exit(f"the manager does not answer: {error}")
print(answer.rpartition("\n")[2])
sys.exit(answer.split()[1:2] != ["200"])
