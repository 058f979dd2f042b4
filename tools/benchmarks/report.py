"""Tables of medians, and of ratios taken round by round."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

#: For each contender's label, one value a round.
Samples = dict[str, list[float]]

#: Any other unit is a count.
UNITS = {"µs": 1e6, "ms": 1e3}


@dataclass(frozen=True)
class Target:
    ratio: float
    is_floor: bool = False

    def verdict(self, ratio: float) -> str:
        is_met = ratio >= self.ratio if self.is_floor else ratio <= self.ratio
        sign = "≥" if self.is_floor else "≤"
        return f"target {sign} {self.ratio:g}: {'met' if is_met else 'MISSED'}"


def quartiles(values: Sequence[float]) -> list[float]:
    if len(values) == 1:
        return [values[0]] * 3
    return statistics.quantiles(values, n=4, method="inclusive")


class Report:
    def __init__(self) -> None:
        self.case = ""
        self.tables: list[dict[str, Any]] = []

    def begin(self, case: str, description: str) -> None:
        self.case = case
        print(f"\n== {case}: {description}", flush=True)

    def table(
        self,
        title: str,
        samples: Samples,
        unit: str = "µs",
        *,
        against: Sequence[str] = ("stock",),
        targets: Mapping[str, Target] | None = None,
    ) -> None:
        """Times are given in seconds. `targets` are for the ratios to the first of `against`."""
        factor = UNITS.get(unit, 1)
        values = {label: [v * factor for v in rounds] for label, rounds in samples.items()}
        self.tables.append({"case": self.case, "title": title, "unit": unit, "samples": values})
        baselines = [label for label in against if all(values.get(label, [0]))]
        lines = [["", unit, *(f"/ {label}" for label in baselines)]]
        for label, rounds in values.items():
            line = [label, _spread(rounds, ",.0f" if min(rounds) >= 10 else ".1f")]
            for baseline in baselines:
                ratios = [ours / base for ours, base in zip(rounds, values[baseline], strict=True)]
                cell = "1" if label == baseline else _spread(ratios, ".2f")
                if baseline == against[0] and (target := (targets or {}).get(label)):
                    cell += f"  {target.verdict(statistics.median(ratios))}"
                line.append(cell)
            lines.append(line)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print(f"\n{title} (rounds: {len(rounds)})")
        for line in lines:
            print("  " + "   ".join(map(str.ljust, line, widths)).rstrip(), flush=True)

    def note(self, text: str) -> None:
        print(f"  {text}", flush=True)


def _spread(values: Sequence[float], style: str) -> str:
    low, median, high = (format(value, style) for value in quartiles(values))
    return median if len(values) == 1 else f"{median} [{low} to {high}]"
