import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from conformative import UserError
from conformative_server.commands.bench.command import FULL, parse, room_for, systems
from conformative_server.commands.bench.measurement import Contest, Run, Start
from conformative_server.commands.bench.report import Report
from conformative_server.commands.bench.roofline import Roofline
from conformative_server.commands.bench.streaming import stream
from conformative_server.commands.bench.systems import Loop
from conformative_server.commands.bench.workload import Cell, Job, Reply
from conformative_server.pair.shape import Shape
from tests.server.commands.shapes import write_config

JOB = Job([[1, 2], [1, 3]], [], new_tokens=3, gamma=0.5)


class Scripted:
    may_stop_early = False

    def __init__(self, name, log, length=3):
        self.name, self.log, self.length = name, log, length

    @contextmanager
    def running(self):
        self.log.append(f"start {self.name}")
        yield 1.5
        self.log.append(f"stop {self.name}")

    def freeze(self):
        self.log.append(f"freeze {self.name}")

    def thaw(self):
        self.log.append(f"thaw {self.name}")

    def drafts(self):
        return 0, 0

    def processes(self):
        return [psutil.Process()]

    def run(self, job):
        self.log.append(f"run {self.name}")
        return [Reply([7] * self.length, [1.0, 1.1, 1.2]), Reply([7] * 3, [2.0, 2.1, 3.1])]


def hold(systems, *, repeats=2, enough_s=1e9, on_gpu=False):
    contest = Contest(systems, {"2x3": JOB}, [], repeats, enough_s, on_gpu)
    contest.hold(print)
    return contest


def test_systems_alternate_and_only_one_is_ever_awake():
    log = []
    run = hold([Scripted("a", log), Scripted("b", log)]).runs[0]
    turns = [f"{step} {name}" for name in "baab" for step in ("thaw", "run", "freeze")]
    assert log == ["start a", "freeze a", "start b", "freeze b", *turns, "stop b", "stop a"]
    assert (run.num_tokens, run.first_token_s) == (6, 1.5)
    assert (run.gap_p50_s, run.gap_p99_s) == pytest.approx((0.1, 0.973))
    assert run.peak_bytes == pytest.approx(psutil.Process().memory_full_info().pss, rel=0.2)


def test_on_a_gpu_only_one_system_is_ever_loaded(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.device_memory_used", lambda gpu: 10 + gpu)
    log = []
    contest = hold([Scripted("a", log), Scripted("b", log)], on_gpu=True)
    assert log == [f"{step} {name}" for name in "baab" for step in ("start", "run", "stop")]
    assert contest.runs[0].peak_bytes == 21


def test_a_slow_cell_is_not_repeated():
    assert len(hold([Scripted("a", [])], repeats=5, enough_s=1e-12).runs) == 1


def test_a_system_that_makes_too_few_tokens_gets_no_figure():
    with pytest.raises(UserError, match="a made 5 tokens instead of 6"):
        hold([Scripted("a", [], length=2)])


def test_a_run_that_stops_early_is_projected_at_its_last_pace():
    slowing = Scripted("transformers", [])
    slowing.may_stop_early = True
    slowing.run = lambda job: [Reply([7] * 8, [1, 2, 3, 5, 7, 9, 11, 19])] * 2
    contest = Contest([slowing], {"2x58": replace(JOB, new_tokens=58)}, [], 1, 1, False)
    contest.hold(print)
    (run,) = contest.runs
    assert (run.num_tokens, run.elapsed_s) == (116, pytest.approx(50 * 2, abs=1))
    text = Report({}, Roofline("test", 1, 1, 2), {"2x58": 9}, contest).as_markdown()
    assert "| <1.2 " in text


def test_freezing_and_stopping_reach_a_systems_children():
    script = "import os, time\nif os.fork(): print(flush=True)\ntime.sleep(60)"
    system = Loop("sleeper", [sys.executable, "-c", script])
    with system.running():
        parent, child = system.processes()
        system.freeze()
        wait_until(lambda: {parent.status(), child.status()} == {psutil.STATUS_STOPPED})
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def wait_until(condition):
    for _ in range(500):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("still not so after five seconds")


def test_a_system_that_fails_to_start_shows_its_output():
    system = Loop("broken", [sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(UserError, match="no such model"), system.running():
        pass


def test_each_turn_carries_the_last_and_no_run_shares_a_cache():
    bodies = []

    async def complete(request):
        bodies.append(await request.json())
        chunks = (json.dumps({"choices": [{"token_ids": ids}]}) for ids in ([7], [8, 9]))
        return web.Response(text="".join(f"data: {c}\n\n" for c in [*chunks, "[DONE]"]))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with TestServer(app, host="127.0.0.1") as server:
            job = Job([[1, 2]], [[5]], 3, 0.3)
            return [await stream(str(server.make_url("")), job, mixed) for mixed in (True, False)]

    mixed, _ = asyncio.run(run())
    assert [(r.token_ids, len(r.arrivals_s)) for r in mixed] == [([7, 8, 9], 3)] * 2
    assert [body["prompt"] for body in bodies] == [[1, 2], [1, 2, 7, 8, 9, 5]] * 2
    assert [body.get("gamma") for body in bodies] == [0.3, 0.3, None, None]
    assert {(b["top_p"], b["ignore_eos"], b["max_tokens"]) for b in bodies} == {(0.95, True, 3)}
    assert bodies[0]["cache_salt"] == bodies[1]["cache_salt"] != bodies[2]["cache_salt"]


def test_the_roofline_is_set_by_reads_alone_and_by_arithmetic_in_a_crowd(tmp_path):
    llama = Shape.read(write_config(tmp_path, "llama3"))  # 7.5e9 weights for each token
    device = Roofline("test", flops_per_s=300e12, bytes_per_s=1.5e12, value_bytes=2)
    alone, crowd = (Job([[1]] * count, [], 4, 0.5) for count in (1, 1000))
    assert device.tokens_per_s([llama] * 2, alone) == pytest.approx(50, rel=0.01)
    assert device.tokens_per_s([llama] * 2, crowd) == pytest.approx(10_000, rel=0.01)


def test_the_table_gives_medians_ranges_and_the_pairs_lead():
    run = Run("2x3", "pair", 600, 1.0, 0.25, 0.01, 0.02, 3 << 30)
    runs = [replace(run, elapsed_s=s) for s in (1, 2, 6)]
    runs.append(replace(run, system="transformers", elapsed_s=10))
    entrants = [Scripted("transformers", []), Scripted("pair", [])]
    contest = Contest(entrants, {"2x3": JOB}, [], 3, 1, False, {"pair": Start(30, 1)}, runs)
    text = Report({"gamma": 0.0}, Roofline("test", 1, 1, 2), {"2x3": 900}, contest).as_markdown()
    rows = [" ".join(line.split()) for line in text.splitlines() if "2x3" in line]
    assert rows == [
        "| 2x3 | pair | 3 | 300.0 (100.0-600.0) | | 900 | 250 | 10.0 | 20.0 | 3.0 |",
        "| 2x3 | transformers | 1 | 60.0 | 5.00x | | 250 | 10.0 | 20.0 | 3.0 |",
    ]
    assert "gamma 0.0" in text


def test_both_servers_get_the_same_flags_and_only_the_pair_a_base():
    args = parse(["a", "--base", "b", "--base-quantization", "int8", "--", "--max-num-seqs", "9"])
    _, single, pair = (" ".join(system.command) for system in systems(args, "cpu"))
    same = "a --dtype bfloat16 --max-num-seqs 9"
    assert single.endswith(f"vllm.entrypoints.cli.main serve --generation-config=vllm {same}")
    assert pair.endswith(f"conformative serve {same} --base b --base-quantization int8")


def test_a_draft_goes_only_to_the_systems_named_for_it(capsys):
    single, pair = systems(parse(["a", "--base", "b", "--draft", "c", "--draft-tokens=2"]), "cpu")
    assert (single.name, pair.name) == ("single", "pair+draft")
    assert "speculative" not in " ".join(single.command)
    drafts = json.loads(pair.command[-1].removeprefix("--speculative-config="))
    assert (drafts["model"], drafts["num_speculative_tokens"]) == ("c", 2)
    with pytest.raises(SystemExit):
        parse(["a", "--base", "b", "--systems", "pair+draft"])
    assert "needs --draft" in capsys.readouterr().err


def test_a_drafted_pair_leads_the_table_with_the_share_that_it_accepted():
    run = Run("2x3", "pair", 600, 3.0, 0.25, 0.01, 0.02, 3 << 30)
    runs = [run, replace(run, system="pair+draft", elapsed_s=2, accepted=0.4)]
    entrants = [Scripted("pair", []), Scripted("pair+draft", [])]
    contest = Contest(entrants, {"2x3": JOB}, [], 1, 1, False, {"pair": Start(30, 1)}, runs)
    text = Report({}, Roofline("test", 1, 1, 2), {"2x3": 900}, contest).as_markdown()
    assert [" ".join(line.split()) for line in text.splitlines() if "2x3" in line] == [
        "| 2x3 | pair+draft | 1 | 300.0 | | | 250 | 10.0 | 20.0 | 3.0 | 40% |",
        "| 2x3 | pair | 1 | 200.0 | 1.50x | 900 | 250 | 10.0 | 20.0 | 3.0 | |",
    ]


def test_a_small_job_gets_only_the_cache_that_it_needs(tmp_path):
    llama = Shape.read(write_config(tmp_path, "llama3"))  # 128 KiB for each token
    small = Job([[1] * 30] * 3, [[1] * 6], new_tokens=50, gamma=0.5)
    flags = ["--max-model-len=200", f"--kv-cache-memory-bytes={4 * 200 * 2 * 128 * 1024}"]
    assert room_for([small], [llama] * 2, "bfloat16") == flags
    assert room_for([small, Job([[1]] * 256, [], 500, 0.5)], [llama] * 2, "bfloat16") == []


def test_cells_are_read_as_they_are_written():
    assert [str(Cell.parse(cell)) for cell in FULL] == FULL
    for text in "50", "0x128", "8x1", "8x128:short":
        with pytest.raises(UserError, match="like 50x128"):
            Cell.parse(text)


@pytest.mark.extended
@pytest.mark.parametrize("names", [["transformers", "pair"], ["single"]])
def test_real_systems_make_the_same_number_of_tokens(small_pair, tmp_path, names):
    instruct, base = small_pair
    command = [sys.executable, "-m", "conformative", "bench", instruct, "--base", base]
    options = ["--cells", "3x4", "2x4:chat", "--repeats", "2", "--json", tmp_path / "out.json"]
    subprocess.run([*command, *options, "--systems", *names], check=True)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert {(run["system"], run["cell"], run["num_tokens"]) for run in runs} == {
        (name, *cell) for name in names for cell in [("3x4", 12), ("2x4:chat", 24)]
    }
