"""The results of GPU cases: a JSON Lines file, and the Markdown section that is built from it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.harness import format_cell, format_speedups, format_table


@dataclass
class Result:
    stage: str = ""
    case: str = ""
    status: str = "passed"  # or "skipped" or "failed"
    message: str = ""
    title: str = ""  # of the table that `row` belongs to
    row: dict[str, Any] = field(default_factory=dict)
    profile: str = ""  # device time by kernel
    seconds: float = 0.0  # of the whole case, including setup
    hardware: str = ""
    command: str = ""


class ResultLog:
    def __init__(self, output_directory: Path, command: str) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory, self.command = output_directory.resolve(), command
        self.path = self.output_directory / "results.jsonl"
        self.failures: list[str] = []

    def append(self, result: Result) -> None:
        result.command = self.command
        if result.status == "failed":
            self.failures.append(result.case)
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(asdict(result)), file=file)
        cells = [f"{name} = {format_cell(value)}" for name, value in result.row.items() if value is not None]
        print(f"{result.stage} {result.case} {result.status} in {result.seconds:.1f} s", *cells, sep=" | ")
        for line in [*result.profile.splitlines(), *result.message.splitlines()]:
            print(f"    {line}")
        print(end="", flush=True)
        if section := self.format_section():
            (self.output_directory / "gpu.md").write_text(f"{section}\n", encoding="utf-8")

    def format_section(self) -> str:
        """The tables of docs/benchmarks.md, from the latest result of each benchmark case."""
        lines = self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []
        latest = {(record["stage"], record["case"]): Result(**record) for record in map(json.loads, lines)}
        results = [result for result in latest.values() if result.stage in ("lloyd", "calls")]
        passed = [result for result in results if result.status == "passed"]
        if not passed:
            return ""
        parts = [
            _format_table(title, [result for result in passed if result.title == title])
            for title in dict.fromkeys(result.title for result in passed)
        ]
        if profiles := [[result.case, result.profile] for result in passed if result.profile]:
            parts += ["### Time by kernel", format_table(["case", "device time, ms (launches)"], profiles)]
        if missing := [f"{result.case} ({result.status})" for result in results if result.status != "passed"]:
            parts.append(f"Not measured: {', '.join(missing)}.")
        parts += dict.fromkeys(f"`{result.command}` on {result.hardware}." for result in passed)
        return "\n\n".join(parts)


def _format_table(title: str, results: list[Result]) -> str:
    columns = list(dict.fromkeys(name for result in results for name in result.row))
    rows = [[result.case, *map(result.row.get, columns)] for result in results]
    text = f"### {title}\n\n{format_table(['case', *columns], rows)}"
    speedups = {result.case: result.row["speed-up"] for result in results if result.row.get("speed-up")}
    return f"{text}\n\nSpeed-up: {format_speedups(speedups)}." if speedups else text
