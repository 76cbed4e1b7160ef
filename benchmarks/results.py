"""Rows of measurements, and the table and the chart that docs/performance.md makes of them."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
END = "<!-- speed.py writes the sections above, one for each instruction set -->"
RATE = "tokens/s"
COLORS = {"jaxllm": "#1f6feb", "llama.cpp": "#8b949e", "OpenVINO GenAI": "#d29922"}


class Row(msgspec.Struct):
    """Each list has a figure for every round. Unless the unit is RATE, less is better."""

    model: str
    name: str
    unit: str
    ours: Sequence[float]
    beside: str = ""
    theirs: Sequence[float] = ()
    limits: Sequence[float] = ()
    setting: str = ""  # the peer's

    def cells(self) -> list[str]:
        ours = f"{_figure(self.ours)} {self.unit}"
        cells = [self.model, self.name, ours, "", "", ""]
        if self.theirs:
            pair = (self.ours, self.theirs) if self.unit == RATE else (self.theirs, self.ours)
            ratios = _ratios(*pair)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
            cells[3] = ", ".join(filter(None, [self.beside, self.setting]))
            cells[3] += f": {_figure(self.theirs)}"
            cells[4] = f"**{statistics.median(ratios):.2f}x** ({spread})"
        if self.limits:
            cells[5] = f"{self.share(self.ours):.0%} of {_figure(self.limits)}"
        return cells

    def share(self, rates: Sequence[float]) -> float:
        return statistics.median(_ratios(rates, self.limits))


def table(rows: list[Row]) -> str:
    header = ["Model", "Measurement", "jaxllm", "Beside", "Speed-up (range)", "Share of the limit"]
    lines = [header, ["---"] * len(header), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(rows: list[Row], isa: str, hardware: str) -> None:
    """Replaces the page's section for this instruction set, or adds one."""
    chart, heading = PAGE.with_name(f"performance-{isa}.svg"), f"## With `{isa}`\n"
    _chart([row for row in rows if row.beside in COLORS and row.limits], chart)
    picture = f"![Each server's share of the machine's limit, for each workload]({chart.name})"
    section = f"{heading}\n{hardware}\n\n{picture}\n\n{table(rows)}\n\n"
    before, _, after = PAGE.read_text().partition(END)
    intro, *sections = re.split("(?m)^(?=## With `)", before)
    others = [own for own in sections if not own.startswith(heading)]
    PAGE.write_text("".join([intro, section, *others, END, after]))


def _chart(rows: list[Row], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    bars: dict[str, dict[str, dict[str, tuple[float, str]]]] = {}
    for row in rows:
        group = bars.setdefault(row.model, {}).setdefault(row.name, {})
        for server, rates in (("jaxllm", row.ours), (row.beside, row.theirs)):
            group[server] = 100 * row.share(rates), _figure(rates)
    figure, axes = plt.subplots(
        1,
        len(bars),
        figsize=(4.5 * max(len(bars), 2), 3.4),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    drawn = {}
    for panel, (model, groups) in zip(axes[0], bars.items(), strict=True):
        for place, group in enumerate(groups.values()):
            for index, (server, (share, rate)) in enumerate(group.items()):
                x = place + 0.3 * (index - (len(group) - 1) / 2)
                drawn[server] = panel.bar(x, share, 0.28, color=COLORS[server])
                panel.bar_label(drawn[server], [rate], fontsize=8)
        panel.axhline(100, color="black", linewidth=0.6, linestyle=":")
        panel.set(title=model, xticks=range(len(groups)), xticklabels=list(groups), ylim=(0, 108))
        panel.spines[["top", "right"]].set_visible(False)
    axes[0, 0].set_ylabel("% of the limit (labels: tokens/s)")
    figure.legend(drawn.values(), drawn, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def _ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def _figure(rounds: Sequence[float]) -> str:
    value = statistics.median(rounds)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"
