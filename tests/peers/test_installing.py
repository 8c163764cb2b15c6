"""The committed package, installed outside the checkout in each way, on the Python that runs the tests."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

pytestmark = pytest.mark.peers

CHECKOUT = Path(__file__).parents[2]


def run(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    run("git", "clone", CHECKOUT, folder / "clone")
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "build")
    run(folder / "venv/bin/pyproject-build", "--outdir", folder, folder / "clone")
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{CHECKOUT}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_runs_the_examples_and_serves_the_page(sources, kind, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run((programs := tmp_path / "venv/bin") / "pip", "install", sources[kind])
    newcomer = {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": str(programs)}}
    for example in ("steer_and_stop.py", "own_provider.py"):
        assert run(programs / "python", CHECKOUT / "examples" / example, **newcomer)

    arguments = [programs / "clawtrio", "gateway", "run", "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **newcomer) as gateway:
        try:
            url = re.search(r"http://\S+", gateway.stdout.readline())[0]
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            files = re.findall(r'(?:src|href)="/?([^"#:]+)"', get(url).read().decode())
            assert len(files) > 1
            assert all(get(url + file).read() for file in files)
            assert f"pid {gateway.pid}" in run(programs / "clawtrio", "status", **newcomer)
        finally:
            gateway.terminate()
    assert gateway.returncode == 0
