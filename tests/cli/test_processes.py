import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness import survivors
from conformative import UserError
from conformative.processes import LocalServer

FAKE = (sys.executable, "-m", "tests.client.fake")


@pytest.fixture(autouse=True)
def _from_the_root(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)


def test_a_server_is_ready_inside_the_block_and_restarts_on_its_port():
    with LocalServer(FAKE) as server:
        assert server.is_healthy()
        server.process.kill()
        server.process.wait()
        assert not server.is_healthy()
        server.start()
        assert server.is_healthy()
    assert server.process.poll() is not None


def test_a_server_that_never_answers_is_stopped_and_its_output_shown():
    server = LocalServer(["sh", "-c", "echo loading; exec sleep 60"])
    server.start_timeout_s = 0.3
    with pytest.raises(UserError, match=r"did not start. Its last output:\nloading"), server:
        pass
    assert server.process.poll() is not None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_parent_stops_its_child(number):
    script = f"""
import signal, time
from conformative.processes import Child, unwind_on_signals
signal.signal({number}, signal.SIG_DFL)
unwind_on_signals()
with Child(["sleep", "60"]) as child:
    print(child.process.pid, flush=True)
    for _ in range(600):  # A signal that lands just before a sleep waits for its end.
        time.sleep(0.1)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(number)
    assert parent.returncode == 128 + number
    assert not survivors([child], timeout_s=5)
