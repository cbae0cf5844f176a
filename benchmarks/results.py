"""The JSON file of results: rewritten as each one arrives, and extended by later runs."""

import json
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.problems import floor_ms
from benchmarks.tasks import CONTENDERS, Task, as_computed

Row = dict[str, Any]


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_text()) if path.exists() else default


def _write(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text)
    partial.replace(path)


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _key(set_name: str, case: str, contender: str) -> str:
    return f"{set_name} | {case} | {contender}"


class Results:
    """Samples of the outputs go to a second file, so that a later run can be checked against this one."""

    def __init__(self, path: Path, tflops: float, terabytes: float, profile: bool = False) -> None:
        self.path, self._samples_path = path, path.with_suffix(".samples.json")
        self._peaks, self._profile = (tflops, terabytes), profile
        earlier = _read(path, {"machine": {}, "rows": []})
        self.machine: Row = {**earlier["machine"], "peak_tflops": tflops, "peak_terabytes": terabytes}
        self._rows = {_key(row["set"], row["case"], row["contender"]): row for row in earlier["rows"]}
        self._samples = _read(self._samples_path, {})
        self._lock, self._start = threading.Lock(), time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def has(self, task: Task) -> bool:
        row = self._rows.get(_key(task.set, task.case.name, task.contender), {})
        return ("ms" if task.runs else "compile_s") in row

    def log(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    def describe(self, facts: Row) -> None:
        with self._lock:
            self.machine.update(facts)

    def begin(self, task: Task, jobs: int) -> None:
        """Forgets an earlier run's result of this task."""
        with self._lock:
            key = _key(task.set, task.case.name, task.contender)
            self._rows.pop(key, None)
            self._samples.pop(key, None)
            self._row(task)["jobs"] = jobs

    def update(self, task: Task, news: Row) -> None:
        news = {name: value for name, value in news.items() if value is not None}
        if not self._profile:
            news.pop("kernels", None)
        with self._lock:
            samples = news.pop("samples", None)
            self._row(task).update({name: _rounded(value) for name, value in news.items()})
            if samples:
                self._samples[_key(task.set, task.case.name, task.contender)] = samples
                self._compare(task)
            self._save_rows()
        shown = [f"{k} {news[k]:.3g}" for k in ("first_s", "warm_first_s", "ms") if k in news]
        outcome = news.get("error") or ", ".join(shown) or "done"
        self.log(f"{task.contender:10} {task.set:10} {task.case.name:40} {outcome}")

    def close(self) -> None:
        self._save_rows()
        _write(self._samples_path, json.dumps(self._samples))

    def _row(self, task: Task) -> Row:
        names = {"set": task.set, "case": task.case.name, "contender": task.contender}
        floor = floor_ms(as_computed(task.case, task.contender), *self._peaks)
        row = {**names, "floor_ms": _rounded(floor)} if floor else names
        return self._rows.setdefault(_key(*names.values()), row)

    def _compare(self, task: Task) -> None:
        """Checks each of the case's results against the nearest peer's, since a peer can be wrong too."""
        keys = {who: _key(task.set, task.case.name, who) for who in CONTENDERS}
        samples = {who: self._samples[key] for who, key in keys.items() if key in self._samples}
        for who in samples:
            peers = [samples[peer] for peer in samples if peer != who and not CONTENDERS[peer].ours]
            if peers:
                # The bound keeps infinity, which JSON lacks, out of the file.
                difference = min(9.0, *(data.difference(samples[who], peer) for peer in peers))
                agrees = difference <= data.tolerance(as_computed(task.case, who))
                self._rows[keys[who]].update(agrees=agrees, difference=_rounded(difference))

    def _save_rows(self) -> None:
        rows = ",\n".join(json.dumps(row) for row in self._rows.values())
        _write(self.path, f'{{"machine": {json.dumps(self.machine)},\n"rows": [\n{rows}\n]}}\n')
