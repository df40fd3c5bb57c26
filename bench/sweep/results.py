"""The file of results, which lets a run resume, and the lines that are printed from it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bench.report import table
from bench.sweep.verdicts import CRASHED, NOT_EXPORTED, RIGHT, VERDICTS, WRONG, Outcome


@dataclass(frozen=True)
class ImportTime:
    """The CPU time from the file to the portable graph."""

    nodes: int
    seconds: float

    def per_5000_nodes(self) -> float:
        """A smaller model counts as one of 5,000 nodes, since reading its weights takes time too."""
        return self.seconds / max(1, self.nodes / 5000)


@dataclass
class Result:
    model: str
    exporter: str = ""
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by precision
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    resized: bool = False
    import_time: ImportTime | None = None

    def verdicts(self) -> set[str]:
        return {outcome.verdict for outcome in self.outcomes.values()}

    def is_fault(self) -> bool:
        return bool(self.verdicts() & {WRONG, CRASHED})

    def only(self, precisions: Sequence[str]) -> Result:
        outcomes = {precision: self.outcomes[precision] for precision in precisions if precision in self.outcomes}
        return replace(self, outcomes=outcomes)

    def __str__(self) -> str:
        cells = [f"{precision} {outcome!s:17}" for precision, outcome in self.outcomes.items()]
        notes = dict.fromkeys(outcome.note for outcome in self.outcomes.values() if outcome.note)
        seconds = sum(self.seconds.values())
        return f"{self.model:32} {self.exporter:11} {' '.join(cells)} {seconds:3.0f} s  {' | '.join(notes)}".rstrip()


class Journal:
    """One line of JSON for each time that a model was examined. A later outcome replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.results: dict[str, Result] = {}
        text = path.read_text() if path.exists() else ""
        # A run that was killed may have left half a line.
        whole = text[: text.rfind("\n") + 1]
        if whole != text:
            path.write_text(whole)
        for record in map(json.loads, whole.splitlines()):
            outcomes = {precision: Outcome(**fields) for precision, fields in record.pop("outcomes").items()}
            if fields := record.get("import_time"):
                record["import_time"] = ImportTime(**fields)
            self._merge(Result(outcomes=outcomes, **record))

    def _merge(self, result: Result) -> None:
        earlier = self.results.get(result.model, result).outcomes
        self.results[result.model] = replace(result, outcomes=earlier | result.outcomes)

    def add(self, result: Result) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")
        self._merge(result)

    def pending(self, model: str, precisions: Sequence[str], redo: bool) -> tuple[str, ...]:
        """The precisions that have no outcome, and with `redo` those that were not right."""
        known = self.results.get(model, Result(model)).outcomes
        return tuple(one for one in precisions if one not in known or (redo and known[one].verdict != RIGHT))


def _slowest_import(results: Sequence[Result]) -> list[str]:
    times = {result.model: result.import_time for result in results if result.import_time}
    if not times:
        return []
    model, slowest = max(times.items(), key=lambda item: item[1].per_5000_nodes())
    return [f"The slowest import for its size: {model}, {slowest.nodes} nodes in {slowest.seconds:.2f} s of CPU time"]


def summary(results: Sequence[Result], precisions: Sequence[str]) -> str:
    """The counts of verdicts, and the seconds of each phase."""
    rows = []
    for precision in precisions:
        outcomes = [result.outcomes[precision] for result in results if precision in result.outcomes]
        counts = Counter(outcome.verdict for outcome in outcomes)
        cells = {verdict: str(counts[verdict]) for verdict in VERDICTS}
        if overflows := sum(outcome.overflow for outcome in outcomes):
            cells[WRONG] += f" ({overflows} by overflow)"
        rows.append([precision, *cells.values()])
    exported = [result for result in results if result.verdicts() - {NOT_EXPORTED}]
    exporters = Counter(result.exporter for result in exported)
    seconds: dict[str, float] = {}
    for result in results:
        for phase, value in result.seconds.items():
            seconds[phase] = seconds.get(phase, 0) + value
    by_exporter = "".join(f", {count} by {exporter}" for exporter, count in sorted(exporters.items()))
    by_phase = ", ".join(f"{phase} {value:.0f}" for phase, value in seconds.items())
    resized = sum(result.resized for result in exported)
    lines = [
        f"{len(exported)} architectures{by_exporter}; {resized} change a length or an image's size",
        *_slowest_import(results),
        f"Seconds over all workers: {by_phase}",
    ]
    return "\n".join([table(["precision", *VERDICTS], rows), "", *lines])
