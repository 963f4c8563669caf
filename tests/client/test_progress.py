from types import SimpleNamespace

from conformative_client import progress


def test_the_pace_shows_only_once_a_wave_of_replies_is_back(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    display = progress.Progress(visible=True)
    display.start(done=10, total=19, concurrency=3)
    for seconds, num_tokens in (10, 5), (50, 295), (60, 300):
        now = seconds
        display.sampled(num_tokens)
    assert capsys.readouterr().err.splitlines() == [
        "10/19 samples",
        "11/19 samples, 3 under way",
        "12/19 samples, 3 under way",
        "13/19 samples, 10 tokens/s, 02:00 left",
    ]
