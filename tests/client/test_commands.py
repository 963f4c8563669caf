import io
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from conformative.__main__ import main
from conformative_client import Run
from conformative_client.settings import OPTIONS
from tests.client.fake import error, story


@pytest.fixture
def conformative(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["conformative", *arguments])
        return main()

    return call


def test_every_option_reaches_the_request(conformative, fake, tmp_path):
    (tmp_path / "p.csv").write_text("idea,base_prompt\nRain,A tale:\nSnow,A poem:\n")
    options = r"""
        --out run --prompt-field idea --shard 2/2 --format completion --template {prompt}\nGo:
        --model pair --gamma 0 --temperature 0 --top-p 0.5 --max-tokens 7 --extra-body {"top_k":3}
    """
    assert conformative("generate", "p.csv", "--url", fake.url, *options.split()) == 0
    (stored,) = Run("run").samples()
    assert fake.bodies == [
        {
            "model": "pair",
            "prompt": "Snow\nGo:",
            "base_prompt": "A poem:",
            "gamma": 0,
            "temperature": 0,
            "top_p": 0.5,
            "max_tokens": 7,
            "top_k": 3,
            "seed": stored.seed,
        }
    ]


def test_each_request_option_has_a_flag(conformative, fake, tmp_path):
    (tmp_path / "p.txt").write_text("Rain\n")
    flags = r"""
        --spread 0.5 --group g --avoid Red --control-tokens mix --base-context same --no-truncate
        --typical-p 0.9 --mix-before-truncation --mix-reasoning --no-base-only --base-prompt Once
        --top-k 4 --min-p 0.1 --presence-penalty 1 --frequency-penalty -1 --repetition-penalty 1.2
        --xtc-probability 0.5 --xtc-threshold 0.2 --stop END --stop \n
    """
    assert conformative("generate", "p.txt", "--url", fake.url, "--out", "r", *flags.split()) == 0
    assert {name: fake.bodies[0][name] for name in OPTIONS} == {
        "spread": 0.5,
        "group": "g",
        "avoid": ["Red"],
        "xtc_probability": 0.5,
        "xtc_threshold": 0.2,
        "control_tokens": "mix",
        "base_context": "same",
        "truncate": False,
        "typical_p": 0.9,
        "mix_before_truncation": True,
        "mix_reasoning": True,
        "base_only": False,
        "base_prompt": "Once",
        "top_k": 4,
        "min_p": 0.1,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.2,
        "stop": ["END", "\n"],
    }


def test_output_that_is_not_utf8_gets_escapes(conformative, fake, tmp_path, monkeypatch):
    (tmp_path / "p.txt").write_text("Rain\n")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert conformative("generate", "p.txt", "--url", fake.url, "--out", "夜") == 0
    assert sys.stdout.buffer.getvalue() == b"\\u591c/samples.jsonl\n"


def test_an_excel_csv_gives_the_samples_of_a_clean_one(conformative, fake, tmp_path):
    (tmp_path / "clean.csv").write_bytes(b'id,prompt\n1,"Rain, again"\n')
    (tmp_path / "excel.csv").write_bytes(b"\xef\xbb\xbfID;Prompt\r\n1;Rain, again\r\n;\r\n")
    for name in ("clean", "excel"):
        options = ["--url", fake.url, "--out", name, "--seed", "3"]
        assert conformative("generate", f"{name}.csv", *options) == 0
    assert list(Run("excel").samples()) == list(Run("clean").samples()) != []


def test_a_failure_sets_the_exit_code_and_export_reports_it(conformative, fake, tmp_path, capsys):
    fake.respond = lambda body: error(400, "too long") if "bad" in str(body) else story(body)
    (tmp_path / "p.txt").write_text("good\nother\nbad\n")
    options = ["--url", fake.url, "--out", "run", "--shard", "1/2"]
    assert conformative("generate", "p.txt", *options) == 1
    shown = capsys.readouterr().err
    assert re.search(r"^1/2 samples, [\d,]+ tokens/s, 1 failed$", shown, re.MULTILINE)
    assert "prompt 3: HTTP 400: too long" in shown
    assert "\r" not in shown
    assert conformative("export", "run", "--out", "all.csv") == 0
    assert capsys.readouterr() == (
        "all.csv: 1 samples\n",
        "Unfinished: 1 of 2 samples are missing.\nThis is 1 of the job's 2 shards.\n",
    )


def test_a_terminal_gets_a_bar_and_nothing_heavy_is_imported(fake, tmp_path):
    (tmp_path / "p.txt").write_text("Rain\n")
    code = (
        "import sys; sys.modules.update(torch=None, numpy=None, vllm=None, transformers=None)\n"
        "sys.modules.update(pandas=None, pyarrow=None, datasets=None, openpyxl=None)\n"
        "from conformative.__main__ import main; sys.exit(main())"
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    arguments = ["generate", "p.txt", "--url", fake.url, "--out", "run", "-n", "3"]
    client = subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how Linux says that the terminal has closed
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert client.returncode == 0
    assert re.search(r"100%\|.+\| 3/3 samples, [\d,]+ tokens/s, 00:00 left", shown.decode())
