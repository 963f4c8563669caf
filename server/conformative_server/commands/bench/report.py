"""The results, as Markdown for people and as JSON for programs."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from conformative_server.commands.bench.measurement import Contest, Run
from conformative_server.commands.bench.roofline import Roofline
from conformative_server.commands.tables import markdown
from conformative_server.pair.sizing import GIB


@dataclass(frozen=True)
class Report:
    settings: dict[str, Any]
    roofline: Roofline
    limits: dict[str, float]  # tokens/s for each cell
    contest: Contest

    def as_json(self) -> dict[str, Any]:
        return {
            "settings": self.settings,
            "roofline": asdict(self.roofline) | {"tokens_per_s": self.limits},
            "starts": {name: asdict(start) for name, start in self.contest.starts.items()},
            "runs": [asdict(run) | {"tokens_per_s": run.tokens_per_s} for run in self.contest.runs],
        }

    def as_markdown(self) -> str:
        contest, roofline = self.contest, self.roofline
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        names = [system.name for system in reversed(contest.systems)]
        measured = [
            runs for cell in contest.jobs for n in names if (runs := contest.runs_of(cell, n))
        ]
        starts = [
            {"System": name, "Ready, s": f"{s.ready_s:.1f}", "Warm-up, s": f"{s.warm_up_s:.1f}"}
            for name, s in reversed(contest.starts.items())
        ]
        return "\n\n".join(
            [
                f"{settings}.\n{roofline.hardware}: {roofline.flops_per_s / 1e9:,.0f} GFLOP/s, "
                f"{roofline.bytes_per_s / 1e9:,.0f} GB/s.",
                markdown([self._row(runs) for runs in measured]),
                "Medians over the runs, with the range in brackets. The roofline is the most "
                "tokens/s that this device allows the unquantised pair. A bound (<, >) means that "
                "Transformers reached --limit, and is credited with its last pace for the rest.",
                markdown(starts),
            ]
        )

    def _row(self, runs: list[Run]) -> dict[str, str]:
        cell, system = runs[0].cell, runs[0].system
        speeds = [run.tokens_per_s for run in runs]
        spread = f" ({min(speeds):.1f}-{max(speeds):.1f})" if len(runs) > 1 else ""
        pair = "pair+draft" if self.contest.runs_of(cell, "pair+draft") else "pair"
        ours = [run.tokens_per_s for run in self.contest.runs_of(cell, pair)]
        is_peer = system != pair
        at_most, at_least = "<>" if any(run.projected for run in runs) else ("", "")
        lead = f"{at_least}{median(ours) / median(speeds):.2f}x" if ours and is_peer else ""
        shares = [run.accepted for run in runs if run.accepted is not None]
        return {
            "Cell": cell,
            "System": system,
            "Runs": str(len(runs)),
            "Tokens/s": f"{at_most}{median(speeds):.1f}{spread}",
            "Pair / this": lead,
            "Roofline": f"{self.limits[cell]:.0f}" if system == "pair" else "",
            "First token, ms": f"{1000 * median(run.first_token_s for run in runs):.0f}",
            "Gap p50, ms": f"{1000 * median(run.gap_p50_s for run in runs):.1f}",
            "Gap p99, ms": f"{1000 * median(run.gap_p99_s for run in runs):.1f}",
            "Peak GiB": f"{max(run.peak_bytes for run in runs) / GIB:.1f}",
        } | ({"Accepted": f"{median(shares):.0%}"} if shares else {})
