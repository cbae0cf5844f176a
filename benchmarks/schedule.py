"""Runs tasks in waves: many workers compile and tune at once, then each measures while the rest idle."""

import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.problems import AnyNetwork
from benchmarks.results import Results
from benchmarks.tasks import CONTENDERS, Task, share
from benchmarks.worker import Worker, WorkerLost

PROCESSES_PER_JOB = 2  # A worker that has compiled waits for its turn, and another takes its core.
CONTEXT_GIB = 0.7  # What an idle process holds on the card.
TUNING_GIB = 1  # On average: most of compiling needs no device memory.
MEASURE_SECONDS = 0.3  # For an operator, roughly. A network takes eight times that.
MEASURE_TIMEOUT = 60


@dataclass(frozen=True)
class Settings:
    jobs: int = 1
    deadline: float = math.inf  # By time.monotonic().
    timeout: float = 600
    memory_gib: float = math.inf
    warm: bool = True
    profile: bool = False


class MemoryBudget:
    """Makes a stage wait until its memory fits beside the other stages' and the idle processes'."""

    def __init__(self, gib: float) -> None:
        self._free, self._stages, self._changed = gib, 0, threading.Condition()

    def add_process(self, count: int = 1) -> None:
        with self._changed:
            self._free -= count * CONTEXT_GIB
            self._changed.notify_all()

    @contextlib.contextmanager
    def reserve(self, gib: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: gib <= self._free or not self._stages)
            self._free, self._stages = self._free - gib, self._stages + 1
        try:
            yield
        finally:
            with self._changed:
                self._free, self._stages = self._free + gib, self._stages - 1
                self._changed.notify_all()


class Wave:
    """Takes what it can from `pending`. A task that loses its worker to another's fault stays there."""

    def __init__(
        self, pending: list[Task], retried: list[Task], results: Results, settings: Settings
    ) -> None:
        self.pending, self.retried, self.results, self.settings = pending, retried, results, settings
        processes = PROCESSES_PER_JOB * settings.jobs
        self.groups = share(pending, settings.jobs, processes)[: max(processes, len(CONTENDERS))]
        self.budget = MemoryBudget(settings.memory_gib)
        self.workers: list[Worker] = []
        self.ready: dict[Worker, list[Task]] = {}  # Compiled, and waiting to be measured.
        self.warm: set[Worker] = set()
        # Compiling ends in time to measure, and no case starts just before that.
        left = settings.deadline - time.monotonic()
        measuring = MEASURE_SECONDS * sum(
            8 if isinstance(t.case, AnyNetwork) else 1 for t in chain(*self.groups)
        )
        self.cutoff = settings.deadline - min(measuring, 0.4 * left)
        self.last_start = self.cutoff - min(15, 0.1 * left)

    def run(self) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            pool = ThreadPoolExecutor(self.settings.jobs)
            try:
                caches = [Path(folder, str(index)) for index in range(len(self.groups))]
                cold = [pool.submit(self._prepare, *pair) for pair in zip(self.groups, caches)]
                warm = [pool.submit(self._repeat, *pair) for pair in zip(cold, caches) if self.settings.warm]
                for future in cold + warm:
                    future.result()
                count = sum(map(len, self.ready.values()))
                self.results.log(f"{count} cases are compiled; measuring them one by one")
                self._measure()
            finally:
                self.cutoff = self.last_start = -math.inf
                pool.shutdown(cancel_futures=True)
                self._stop(*self.workers)

    def _prepare(self, group: list[Task], caches: Path) -> Worker | None:
        """Brings each task to its first result in a new worker, and returns that if any got there."""
        if time.monotonic() > self.last_start:
            return None
        worker, at_fault, done = self._start(group[0], caches), group, []
        try:
            self.results.describe(self._receive(worker, self.settings.timeout))
            for task in group:
                if time.monotonic() > self.last_start:
                    break
                at_fault = [task]
                self.results.begin(task, self.settings.jobs)
                row = self._first_result(worker, task)
                if "error" not in row and CONTENDERS[task.contender].ours:
                    row |= self._stage(worker, "explain", task, TUNING_GIB)
                if "error" in row or not task.runs:
                    self._finish(task, row)
                else:
                    self.results.update(task, row)
                    done.append(task)
        except WorkerLost as reason:
            for task in at_fault:
                self._finish(task, {"error": str(reason)})
            done = []
        if not done:
            self._stop(worker)
            return None
        self.ready[worker] = done
        return worker

    def _repeat(self, prepared: Future[Worker | None], caches: Path) -> None:
        """Times the first results again in a second process, which finds the first one's tuning cache."""
        cold = prepared.result()
        tasks = [task for task in self.ready[cold] if task.repeats_warm] if cold else []
        if not (cold and tasks) or time.monotonic() > self.last_start:
            return
        worker = self._start(tasks[0], caches, warm=True)
        self.warm.add(worker)
        with contextlib.suppress(WorkerLost):
            self._receive(worker, self.settings.timeout)
            rows = [self._first_result(worker, task) for task in tasks]
            for task, row in zip(tasks, rows):
                self._record_warm(task, row)
            if worker.keeps_memory and not any("error" in row for row in rows):
                self.ready[worker], worker = self.ready.pop(cold), cold
        self._stop(worker)

    def _record_warm(self, task: Task, row: dict[str, Any]) -> None:
        self.results.update(task, {"warm_first_s": row.get("first_s"), "warm_error": row.get("error")})

    def _measure(self) -> None:
        self.cutoff = self.settings.deadline
        for worker in sorted(
            self.ready, key=lambda worker: not isinstance(self.ready[worker][0].case, AnyNetwork)
        ):
            for task in self.ready[worker]:
                if time.monotonic() > self.cutoff:
                    return
                try:
                    self._finish(task, self._measured(worker, task))
                except WorkerLost as reason:
                    self._finish(task, {"error": str(reason)})
                    break
            self._stop(worker)

    def _measured(self, worker: Worker, task: Task) -> dict[str, Any]:
        timeout = min(self.settings.timeout, MEASURE_TIMEOUT)
        if worker.keeps_memory:
            worker.send("first_run", task, keep_gib=0)
            record = self._record_warm if worker in self.warm else self.results.update
            record(task, self._receive(worker, timeout))
        worker.send("measure", task, keep_gib=1024)
        return self._receive(worker, timeout)

    def _first_result(self, worker: Worker, task: Task) -> dict[str, Any]:
        """A worker that would keep the memory only compiles, and runs when its turn to measure comes."""
        row = self._stage(worker, "compile", task, TUNING_GIB)
        gib = row.pop("needs_gib", 0) + 0.5
        if "error" in row or not task.runs or worker.keeps_memory:
            return row
        return row | self._stage(worker, "first_run", task, gib)

    def _stage(self, worker: Worker, stage: str, task: Task, gib: float) -> dict[str, Any]:
        with self.budget.reserve(gib):
            worker.send(stage, task, keep_gib=2 * gib)
            return self._receive(worker, self.settings.timeout)

    def _receive(self, worker: Worker, timeout: float) -> dict[str, Any]:
        limit = time.monotonic() + timeout
        return worker.receive(lambda: min(limit, self.cutoff))

    def _finish(self, task: Task, row: dict[str, Any]) -> None:
        """Records the outcome. A case that found the card full gets one more try, in the next wave."""
        self.results.update(task, row)
        message = row.get("error", "").lower()
        if ("out of memory" in message or "resource_exhausted" in message) and task not in self.retried:
            self.retried.append(task)
        else:
            self.pending.remove(task)

    def _start(self, task: Task, caches: Path, warm: bool = False) -> Worker:
        self.budget.add_process()
        self.workers.append(worker := Worker(task, caches, self.settings.profile, warm))
        return worker

    def _stop(self, *workers: Worker) -> None:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        self.budget.add_process(-len(workers))


def run(tasks: Sequence[Task], results: Results, settings: Settings) -> list[Task]:
    """Runs waves until all is done or too little time is left, and returns the unfinished tasks."""
    pending: list[Task] = list(tasks)
    retried: list[Task] = []
    while pending and settings.deadline - time.monotonic() > 15:
        Wave(pending, retried, results, settings).run()
    return pending
