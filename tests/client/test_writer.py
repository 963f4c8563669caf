"""After a real crash, the next run ends with exactly the samples asked for."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from conformative_client import IncompleteRun, Run
from tests.client.fake import STALL, pair_cards, story

PROMPTS, N = list("abcde"), 40


@pytest.fixture
def command(fake, tmp_path):
    """The arguments that run the real command into `out`, after the Python code `prelude`."""
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(PROMPTS))

    def arguments(out, prelude="pass"):
        code = f"from conformative.__main__ import main; {prelude}; raise SystemExit(main())"
        options = ["--url", fake.url, "--out", out, "-n", str(N), "--concurrency", "16"]
        return [sys.executable, "-B", "-c", code, "generate", prompts, *options]

    return arguments


def limit_file_size(num_bytes):
    return f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({num_bytes}, {num_bytes}))"


def num_lines(out):
    path = out / "samples.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(out, count):
    deadline = time.monotonic() + 60
    while num_lines(out) < count:
        assert time.monotonic() < deadline, f"no {count} samples in time"
        time.sleep(0.002)


def assert_exact(out):
    lines = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    assert sorted((s["prompt"], s["index"]) for s in lines) == [
        (prompt, index) for prompt in PROMPTS for index in range(N)
    ]
    assert all(s["text"] == story(s) for s in lines)


@pytest.mark.parametrize(("signal_", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_client_killed_twice(command, sample, fake, out, signal_, status):
    for count in (20, 100):
        # Replies stop short of the end, so the run cannot finish before the signal lands.
        fake.respond = lambda body, last=count + 40: STALL if num_lines(out) > last else story(body)
        # A shell starts background jobs with SIGINT ignored.
        prelude = "import signal as s; s.signal(s.SIGINT, s.default_int_handler)"
        with subprocess.Popen(command(out, prelude)) as client:
            wait_for_lines(out, count)
            client.send_signal(signal_)
        assert client.returncode == status
    fake.respond = story
    sample(PROMPTS, n=N)
    assert_exact(out)


def test_client_killed_in_the_middle_of_a_line(command, sample, out):
    """The kernel kills it, with no clean-up, as the file's 10,001st byte is written."""
    fatal = "import signal as s; s.signal(s.SIGXFSZ, s.SIG_DFL); r.setrlimit(r.RLIMIT_CORE, (0, 0))"
    client = subprocess.run(command(out, f"{limit_file_size(10_000)}; {fatal}"))
    assert client.returncode == -signal.SIGXFSZ
    torn = (out / "samples.jsonl").read_bytes()
    assert (len(torn), torn.endswith(b"\n")) == (10_000, False)
    assert len(list(Run(out).samples())) == torn.count(b"\n")
    sample(PROMPTS, n=N)
    assert_exact(out)


def test_write_refused_in_the_middle_of_a_line(command, sample, out):
    client = subprocess.run(command(out, limit_file_size(10_000)), capture_output=True, text=True)
    assert client.returncode == 1
    assert "cannot write" in client.stderr
    assert (out / "samples.jsonl").read_bytes().endswith(b"}\n")
    sample(PROMPTS, n=N)
    assert_exact(out)


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux's unshare")
def test_full_disk(command, tmp_path):
    """A 64 kB file system, in a mount namespace of its own, fills up and is then cleared."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = """
        mount -t tmpfs -o size=64k none disk || exit
        head -c 40960 /dev/zero > disk/ballast
        "$@"; echo "status $?"
        "$@"; echo "status $?"
        rm disk/ballast
        "$@"; echo "status $?"
        cp -r disk/run .
    """
    shell = ["unshare", "-rm", "sh", "-c", script, "-", *command(disk / "run")]
    result = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True)
    statuses = [line for line in result.stdout.splitlines() if line.startswith("status")]
    if not statuses:
        pytest.skip(f"cannot mount a file system here: {result.stderr.strip()}")
    assert statuses == ["status 1", "status 1", "status 0"]
    assert result.stderr.count("No space left on device") == 2
    assert_exact(tmp_path / "run")


@contextmanager
def server_process(port):
    command = [sys.executable, "-m", "tests.client.fake", "--port", str(port), "--delay", "0.02"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"http")
            yield
        finally:
            server.kill()


@pytest.mark.parametrize("retries", [0, 1000], ids=["the run gives up", "the run outlasts it"])
def test_server_killed_and_restarted(sample, fake, out, retries, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    fake.stop()  # leaves its port to the processes
    with ThreadPoolExecutor() as pool:
        with server_process(fake.port):
            run = pool.submit(sample, PROMPTS, n=N, concurrency=4, retries=retries)
            wait_for_lines(out, 20)
        assert num_lines(out) < len(PROMPTS) * N
        if not retries:
            with pytest.raises(IncompleteRun, match="Stopped"):
                run.result()
        with server_process(fake.port):
            run.result() if retries else sample(PROMPTS, n=N)
    assert_exact(out)


def test_server_restarted_with_another_model(sample, fake, out):
    fake.respond = lambda body: STALL if len(fake.bodies) > 20 else story(body)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(sample, PROMPTS, n=N, concurrency=4, retries=1000)
        wait_for_lines(out, 20)
        fake.stop()
        fake.cards, fake.respond = pair_cards(base="org/other"), story
        fake.start()
        with pytest.raises(IncompleteRun, match="came back with something else"):
            run.result()
    assert num_lines(out) == 20
