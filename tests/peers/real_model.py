"""llama.cpp with a small real model."""

import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

REAL_MODEL = Path(__file__).parents[3] / "shared" / "tools" / "real-model"


def serve_real_model(window, tmp_path_factory):
    """The body of a fixture that gives the base URL, without `/v1`."""
    if not REAL_MODEL.exists():
        pytest.skip(f"{REAL_MODEL} is not there")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    log = tmp_path_factory.mktemp("real-model") / "log"
    with log.open("wb") as output:
        server = subprocess.Popen([REAL_MODEL, str(port), str(window)], stdout=output, stderr=output)
    try:
        while not is_up(url):
            assert server.poll() is None, log.read_text()[-2000:]
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()


def is_up(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
