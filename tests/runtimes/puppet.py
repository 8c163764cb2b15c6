"""A program that does what the test tells it over a socket, and so can play any backend."""

import json
import os
import socket
import subprocess
import sys
import threading

line = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def tell(value):
    line.sendall(json.dumps(value).encode() + b"\n")


def relay_input():
    for text in sys.stdin:
        tell(text)
    tell(None)


child = subprocess.Popen(["sleep", "90"], stdin=subprocess.DEVNULL, stdout=-3, stderr=-3, start_new_session=True)
tell({"args": sys.argv[2:], "env": dict(os.environ), "pids": [os.getpid(), child.pid]})
threading.Thread(target=relay_input, daemon=True).start()
for order in line.makefile():
    descriptor, value = json.loads(order)
    if descriptor is None:
        os._exit(value)
    os.write(descriptor, value.encode())
