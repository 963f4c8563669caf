"""A progress bar on a terminal, plain lines elsewhere. All of it goes to standard error."""

import sys
import time

from tqdm import tqdm

_LINE_INTERVAL_S = 10.0
_MAX_NOTICES_PER_INTERVAL = 5
_BAR = "{percentage:3.0f}%|{bar}| {n}/{total} samples{postfix}"


class Progress:
    def __init__(self, visible: bool) -> None:
        self._visible = visible
        self._bar: tqdm | None = None
        self._recent_notices: set[str] = set()
        self._started = self._notices_since = self._last_line = time.monotonic()
        self.done = self._total = self._initial = self._concurrency = 0
        self._tokens = self._retries = self._failed = 0

    def start(self, done: int, total: int, concurrency: int) -> None:
        self.done, self._initial, self._total, self._concurrency = done, done, total, concurrency
        self._started = self._last_line = time.monotonic()
        if self._visible and sys.stderr.isatty():
            self._bar = tqdm(total=total, initial=done, bar_format=_BAR, dynamic_ncols=True)
        else:
            self._write(f"{done}/{total} samples")

    def sampled(self, num_tokens: int) -> None:
        self.done += 1
        self._tokens += num_tokens
        self._show()

    def retrying(self, problem: str) -> None:
        self._retries += 1
        self.notify(f"retrying: {problem}")
        self._show()

    def failed(self, prompt_id: str, problem: str) -> None:
        self._failed += 1
        self.notify(f"failed: prompt {prompt_id}: {problem}")
        self._show()

    def notify(self, message: str) -> None:
        """Show a message, unless it is a repeat or one of a flood: the counts cover those."""
        if time.monotonic() - self._notices_since >= _LINE_INTERVAL_S:
            self._recent_notices.clear()
            self._notices_since = time.monotonic()
        recent = self._recent_notices
        if message not in recent and len(recent) < _MAX_NOTICES_PER_INTERVAL:
            recent.add(message)
            self._write(message)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self.done > self._initial or self._failed:
            self._write(f"{self.done}/{self._total} samples, {self._rate()}{self._troubles()}")

    def _show(self) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self._pace() + self._troubles(), refresh=False)
            self._bar.update(self.done - self._bar.n)
        elif now - self._last_line >= _LINE_INTERVAL_S:
            self._last_line = now
            self._write(f"{self.done}/{self._total} samples, {self._pace()}{self._troubles()}")

    def _pace(self) -> str:
        """Until a whole wave of replies is back, the few short ones say nothing of the pace."""
        new, missing = self.done - self._initial, self._total - self.done - self._failed
        if not new or (new < self._concurrency and missing):
            return f"{min(missing, self._concurrency)} under way"
        return f"{self._rate()}, {tqdm.format_interval(missing * self._elapsed() / new)} left"

    def _rate(self) -> str:
        return f"{self._tokens / self._elapsed():,.0f} tokens/s"

    def _troubles(self) -> str:
        troubles = {"retried": self._retries, "failed": self._failed}
        return "".join(f", {count} {word}" for word, count in troubles.items() if count)

    def _elapsed(self) -> float:
        return max(time.monotonic() - self._started, 1e-3)

    def _write(self, line: str) -> None:
        if self._visible:
            tqdm.write(line, file=sys.stderr)
