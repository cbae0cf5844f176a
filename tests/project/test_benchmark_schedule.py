"""The benchmark's schedule, with scripted workers in place of processes."""

import fcntl
import threading
import time

import numpy as np
import pytest

from benchmarks import schedule
from benchmarks.results import Results
from benchmarks.runners import jax_runner
from benchmarks.sets.cases import case_sets
from benchmarks.tasks import select, share
from benchmarks.worker import WorkerLost
from jax_cudnn_conv._tuning import trials, turns

TASKS = select({"depthwise": case_sets(0)["depthwise"]}, [], ["jcc", "xla"])


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs TASKS. `faults` has the replies that a task's stage gives before it succeeds."""

    def run(faults=None, tasks=TASKS, **settings):
        running, moments, workers = {}, [], []

        class ScriptedWorker:
            def __init__(self, first, caches, profile, warm):
                assert warm == any(other.caches == caches for other in workers)
                self.warm, self.keeps_memory = warm, first.is_jax_network and (warm or not first.repeats_warm)
                self.caches, self.alive, self.compiled, self.request = caches, True, [], None
                workers.append(self)

            def send(self, stage, task, keep_gib):
                assert self.alive
                self.compiled += [task] * (stage == "compile")
                assert task in self.compiled
                self.request, running[self] = (stage, tasks.index(task)), stage
                moments.append(list(running.values()))

            def receive(self, until):
                if not self.request:
                    return {"device": "scripted"}
                time.sleep(0.003)
                fault = ((faults or {}).get(self.request) or [None]).pop(0)
                while fault == "hang" and time.monotonic() < until():
                    time.sleep(0.01)
                stage = running.pop(self)
                if fault in ("crash", "hang"):
                    raise WorkerLost(fault)
                ms = 3 if self.keeps_memory else 2
                replies = {"compile": {"needs_gib": 30}, "first_run": {"first_s": 1 if self.warm else 9}}
                return {"error": fault} if fault else (replies | {"measure": {"ms": ms}}).get(stage, {})

            def kill(self):
                self.alive = False

            def join(self):
                pass

        monkeypatch.setattr(schedule, "Worker", ScriptedWorker)
        results = Results(tmp_path / "results.json", 1, 1)
        assert schedule.run(tasks, results, schedule.Settings(jobs=4, **settings)) == []
        assert not any(worker.alive for worker in workers)
        rows = {(row["case"], row["contender"]): row for row in results.rows}
        return [rows[task.case.name, task.contender] for task in tasks], moments

    return run


def test_workers_compile_together_within_the_memory_and_measure_alone(run):
    rows, moments = run(memory_gib=70)
    assert 1 < max(map(len, moments)) <= 4
    assert max(moment.count("first_run") for moment in moments) <= 2
    assert [moment for moment in moments if "measure" in moment] == [["measure"]] * len(TASKS)
    assert {(row["contender"], row["first_s"], row.get("warm_first_s"), row["ms"]) for row in rows} == {
        ("jcc", 9, 1, 2),
        ("xla", 9, None, 2),
    }


def test_networks_are_timed_in_processes_that_keep_their_memory(run):
    rows, _ = run(tasks=select({"networks": case_sets(0)["networks"]}, [], ["jcc", "xla"]))
    assert {(row["contender"], row["first_s"], row.get("warm_first_s"), row["ms"]) for row in rows} == {
        ("jcc", 9, 1, 3),
        ("xla", 9, None, 3),
    }


@pytest.mark.parametrize("stage", ["compile", "first_run", "measure"])
@pytest.mark.parametrize("fault", ["ValueError", "crash", "hang"])
def test_a_fault_costs_only_its_own_row(run, stage, fault):
    rows, _ = run({(stage, 4): [fault]}, timeout=0.05, warm=False)
    assert rows.pop(4)["error"] == fault
    assert all(row["ms"] == 2 and "error" not in row for row in rows)


def test_a_case_that_finds_the_card_full_is_tried_once_more(run):
    rows, _ = run({("first_run", 0): ["Out of memory"], ("first_run", 1): ["Out of memory"] * 2})
    assert (rows[0].get("error"), rows[0]["ms"], rows[1]["error"]) == (None, 2, "Out of memory")


def test_the_deadline_ends_a_hanging_case_in_time_to_measure_the_rest(run, monkeypatch):
    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: 1000 * real())
    monkeypatch.setattr(schedule, "MEASURE_SECONDS", 1000)
    longest = max(range(len(TASKS)), key=lambda index: TASKS[index].seconds)
    rows, _ = run({("compile", longest): ["hang"]}, deadline=time.monotonic() + 5000, timeout=1e9, warm=False)
    assert rows.pop(longest)["error"] == "hang"
    assert all(row["ms"] == 2 for row in rows)


def test_the_whole_benchmark_fits_one_wave_of_sixteen_jobs():
    tasks = select(case_sets(0), [], [])
    groups = share(tasks, jobs=16, processes=32)
    assert 16 < len(groups) <= 32
    assert sorted(id(task) for group in groups for task in group) == sorted(map(id, tasks))
    assert all(len({task.contender for task in group}) == 1 for group in groups)
    assert "hifigan_g" in [task.case.name for group in groups[:2] for task in group]


def test_a_worker_whose_searches_run_side_by_side_takes_its_turns(tmp_path, monkeypatch):
    """One search looks for other processes while a second one prepares, and is then timed."""
    monkeypatch.setattr(turns, "timing", turns.timing)
    monkeypatch.setattr(trials, "_pause_finder", lambda _: lambda: np.zeros(2, np.uint32))
    jax_runner.take_turns_at_timing(tmp_path / "lock")
    looking = threading.Thread(target=trials.is_disturbed, daemon=True)
    with turns.preparing(), (tmp_path / "lock").open("w") as lock:
        looking.start()
        looking.join(0.2)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    looking.join(10)
    assert not looking.is_alive()
    with turns.timing(), (tmp_path / "lock").open("w") as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
