"""The benchmark's arithmetic, checks and tables, and one whole run. No test looks at a real time."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks import data, report, tables, timing
from benchmarks.__main__ import main
from benchmarks.problems import Conv, Network, Norm, floor_ms
from benchmarks.results import Results
from benchmarks.runners import jax_runner
from benchmarks.runners.jax_networks import NetworkStep, network_step
from benchmarks.sets.cases import case_sets
from benchmarks.tasks import Task, as_computed
from benchmarks.worker import Worker, WorkerLost

SETS = case_sets(0)


def test_floors():
    # 1e9 multiplications and additions, or 6e6 bytes, in each of three passes.
    square = Conv("", 1, (1000,), 1000, 1000, 1)
    assert floor_ms(square, tflops=1, terabytes=1) == pytest.approx(3 * 2)
    assert floor_ms(square, tflops=1000, terabytes=1) == pytest.approx(3 * 0.006)
    assert floor_ms(Norm("", (1000, 500), residual=True), 1, 1) == pytest.approx(10 * 0.001)
    # ResNet-50 is known for 4.09e9 multiplications an image.
    assert sum(work.flops for work in SETS["networks"][0].work()) / 256 == pytest.approx(6 * 4.09e9, rel=0.02)


def test_float32_at_half_the_batch_takes_the_same_arithmetic_time():
    for bfloat16, float32 in zip(SETS["networks"], SETS["float32"], strict=True):
        assert (float32.name, 2 * float32.shape[0]) == (bfloat16.name, bfloat16.shape[0])
        assert [work.flops for work in float32.work()] == [work.flops for work in bfloat16.work()]


def test_a_forward_pass_uses_running_statistics():
    """So a sample's result does not depend on the others."""
    step = network_step(named("inference", "dcgan_g").tiny(), "jcc")
    variables, x = step.arguments()
    assert (step.jit()(variables, x)[0] == step.jit()(variables, x.at[1].mul(9))[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", SETS["public-inference"], ids=lambda case: case.name)
def test_a_public_forward_pass_agrees_with_the_plain_models(case):
    ours, stock = (first_samples(case.tiny(), who) for who in ("jcc", "conv_fusion"))
    assert data.difference(ours, stock) < data.tolerance(case)


def test_names_are_unique_and_the_seed_draws_the_unseen_set():
    variants = ("float32", "inference", "float32-inference", "public-inference")
    names = [case.name for name, cases in SETS.items() if name not in variants for case in cases]
    assert len(names) == len(set(names))
    assert len(SETS["unseen"]) == 20
    assert SETS["unseen"] == case_sets(0)["unseen"] != case_sets(1)["unseen"]


def test_device_time_leaves_out_gaps_overlap_and_the_host():
    def line(name, *spans):
        events = (
            f"events {{metadata_id: 1 offset_ps: {a * 10**9} duration_ps: {n * 10**9}}}" for a, n in spans
        )
        return f'lines {{name: "{name}" {" ".join(events)}}}'

    kernel = 'event_metadata {key: 1 value {id: 1 name: "loop_fusion_12"}}'
    gpu = line("Stream #1", (0, 4), (10, 2)) + line("Stream #2", (1, 1), (3, 2)) + line("XLA Ops", (0, 50))
    host = line("Stream", (0, 90))
    text = f'planes {{name: "/device:GPU:0" {gpu} {kernel}}} planes {{name: "/host:CPU" {host}}}'
    events = jax_runner.device_events(jax.profiler.ProfileData.from_text_proto(text))
    row = timing.time_operator(lambda steps: time.sleep(steps * timing.WINDOW_SECONDS), lambda run: events)
    assert row == {"ms": 7, "clock": "device", "kernels": [{"name": "loop_fusion", "ms": 9, "calls": 4}]}


def first_samples(case, contender):
    runner = jax_runner.load(Task("", case, contender), profile=False)
    return (runner.compile() | runner.first_run())["samples"]


@pytest.mark.parametrize("name", ["T 4x4/2 64>3 @64", "channels first dw 3x3 144 @56", "bn+add+relu 256 @56"])
def test_ours_and_xla_get_the_same_data_in_their_own_layouts(name):
    [case] = [case.tiny() for cases in SETS.values() for case in cases if case.name == name]
    ours, stock = (first_samples(case, who) for who in ("jcc", "xla"))
    assert len(ours) == 1 + len(case.inputs)
    assert data.difference(ours, stock) < data.tolerance(case)


def named(set_name, name):
    return next(case for case in SETS[set_name] if case.name == name)


def convolution_types(case):
    step = NetworkStep(case, "xla")
    (parameters, state, _), x = step.shapes()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters)} == {"float32"}
    program = jax.jit(step.model.apply).lower(parameters, state, x)
    return set(re.findall(r"stablehlo\.convolution.* : \(tensor<[\dx]+(\w+)>", program.as_text()))


@pytest.mark.parametrize("case", [named("float32", "dcgan_g"), *SETS["public"]], ids=lambda case: case.name)
def test_a_network_computes_in_the_type_of_its_case(case):
    float32, bfloat16 = (replace(case.tiny(), dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert convolution_types(float32) == {"f32"}
    assert convolution_types(bfloat16) == {"bf16"}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name == "alphazero" else pytest.mark.slow)
        for case in [named("float32", "impala"), *SETS["public"]]
    ],
)
def test_a_networks_contenders_agree(case):
    stock, ours, mixed = (first_samples(case.tiny(), who) for who in ("xla", "jcc", "mixed"))
    assert data.difference(ours, stock) < data.tolerance(case)
    assert data.difference(mixed, stock) < data.tolerance(as_computed(case, "mixed"))
    assert mixed != ours


def test_frameworks_are_imported_only_for_their_own_networks():
    """A worker sets its environment after it has received the case, and before it imports JAX."""
    program = """
import sys
from benchmarks.__main__ import case_sets
cases = case_sets(0)["public"]
assert "jax" not in sys.modules
from benchmarks.runners.jax_networks import NetworkStep
NetworkStep(cases[0].tiny(), "jcc")
assert "equinox" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=report.ROOT, check=True)


def test_mixed_precision_has_the_floor_and_the_tolerance_of_bfloat16(tmp_path):
    results = Results(tmp_path / "results.json", 1, 1)
    for who, loss in ("jcc", 1.05), ("mixed", 1.05), ("xla", 1):
        results.update(Task("float32", SETS["float32"][0], who), {"samples": [[loss]]})
    results.update(Task("public", SETS["public"][0], "jcc"), {"ms": 1})
    ours, mixed, _, public = results.rows
    assert (ours["agrees"], mixed["agrees"]) == (False, True)
    assert ours["floor_ms"] == pytest.approx(2 * mixed["floor_ms"], rel=1e-3)
    assert "floor_ms" not in public


@pytest.mark.parametrize(("factor", "agrees"), [(1.001, True), (1.05, False), (0, False), (np.nan, False)])
def test_a_later_run_is_checked_against_an_earlier_one(factor, agrees, tmp_path):
    values, path = data.noise(0)[:256], tmp_path / "results.json"
    for who, gradient in ("xla", values), ("jcc", values * factor):
        results = Results(path, 1, 1)
        results.update(
            Task("dense", SETS["dense"][0], who), {"ms": 1, "samples": [values.tolist(), gradient.tolist()]}
        )
        results.close()
    rows = json.loads(path.read_text())["rows"]
    assert [(row["contender"], row.get("agrees")) for row in rows] == [("xla", None), ("jcc", agrees)]
    assert len(tables.faults(rows)) == tables.operator_table(rows, "dense").count("wrong") == (not agrees)


def rows_of(set_name, **times):
    return [
        {"set": set_name, "case": case.name, "contender": who, "ms": ms, "floor_ms": 0.5}
        for who, each in times.items()
        for case, ms in zip(SETS[set_name], each)
    ]


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_summaries_compare_with_the_fastest_peer_of_each_case():
    rows = rows_of("dense", jcc=[1, 2], xla=[8, 4], torch=[2, 16])
    rows += rows_of("networks", jcc=[10], xla=[40], torch=[30], compile=[15])
    texts = tables.render({}, rows)
    assert cells(texts["operator-summary"]) == [["dense", "2", "4.00x", "4.00x", "2.00x", "2.00x", "2.00x"]]
    assert cells(texts["network-summary"]) == [
        ["`resnet50`", "10.0", "40.0", "30.0", "15.0", "4.00x", "1.50x"]
    ]


def test_the_float32_and_public_sets_have_tables_once_they_have_rows():
    names = {"float32", "headline", "public"}
    rows = rows_of("networks", jcc=[1], xla=[2])
    assert not names & set(tables.render({}, rows))
    rows += rows_of("float32", jcc=[10], mixed=[4], xla=[40], torch=[30], compile=[15])
    rows += rows_of("public", jcc=[10], mixed=[5], xla=[30])
    texts = tables.render({}, rows)
    assert [line[2] for line in cells(texts["float32"])] == ["10.0", "4.00", "40.0", "30.0", "15.0"]
    assert cells(texts["public"]) == [["alphazero", "10.0", "30.0", "3.00x", "5.00", "2.00x"]]
    assert cells(texts["network-summary"]) == [["`resnet50`", "1.00", "2.00", "2.00x"]]


def test_the_simulation_table_has_the_networks_that_ran_as_on_both_gpus():
    rows = rows_of("networks", as_a100=[2, 2], as_l4=[3]) + rows_of("float32", as_a100=[5], as_l4=[6])
    assert cells(tables.render({}, rows)["simulation"]) == [["`resnet50`", "2.00 / 5.00", "3.00 / 6.00"]]


def test_the_headline_takes_the_fastest_peer_and_leaves_out_what_has_none():
    rows = rows_of("float32", jcc=[10, 10, 10], mixed=[5], xla=[40, 80], conv_fusion=[50, 10], compile=[20])
    rows += rows_of("public", jcc=[1], xla=[32]) + rows_of("inference", jcc=[2], xla=[3])
    assert cells(tables.render({}, rows)["headline"]) == [
        ["`resnet50`", "10.0 (2.00x)", "5.00 (4.00x)", "2.00 (1.50x)"],
        ["`mobilenet_v2`", "10.0 (1.00x)", "", ""],
        ["`alphazero`", "1.00 (32.0x)", "", ""],
        ["**geometric mean**", "4.00x", "4.00x", "1.50x"],
        ["**median**", "2.00x", "4.00x", "1.50x"],
        ["**worst**", "1.00x", "4.00x", "1.50x"],
    ]


def test_flax_counts_with_the_better_of_its_settings_and_as_one_peer():
    rows = rows_of("networks", jcc=[10], xla=[40], conv_fusion=[30])
    assert cells(tables.render({}, rows)["network-summary"]) == [
        ["`resnet50`", "10.0", "40.0", "30.0", "3.00x"]
    ]


def test_the_docs_show_the_recorded_results(tmp_path):
    (tmp_path / "docs").mkdir()
    pages = {name: (report.ROOT / name).read_text() for name in ("README.md", "docs/performance.md")}
    for name, text in pages.items():
        (tmp_path / name).write_text(report.REGION.sub(r"\1\3", text))
    report.main(["--root", str(tmp_path)])
    assert {name: (tmp_path / name).read_text() for name in pages} == pages


def test_report_rewrites_only_the_marked_regions(tmp_path):
    rows = rows_of("dense", jcc=[1], xla=[3]) + rows_of("float32", jcc=[1], xla=[2])
    (tmp_path / "results.json").write_text(json.dumps({"machine": {}, "rows": rows}))
    (tmp_path / "docs").mkdir()
    page = "Before.\n<!-- benchmark: results dense -->\n{}<!-- /benchmark -->\nAfter.\n"
    (tmp_path / "README.md").write_text(page.format("stale\n"))
    report.main([str(tmp_path / "results.json"), "--root", str(tmp_path)])
    assert (tmp_path / "README.md").read_text() == page.format(
        f"\n{tables.operator_table(rows, 'dense')}\n\n"
    )
    assert (tmp_path / "docs/performance.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="no table 'results dense'"):
        report.fill_regions(page.format(""), {"norm": ""})


def raising(layers, x):
    raise ValueError("no such layer")


def crashing(layers, x):
    os._exit(3)


@pytest.mark.slow
def test_a_worker_outlives_an_error_and_its_death_is_noticed(tmp_path):
    raises, crashes = (
        Task("networks", Network("", fault, (1,), 1, 1), "xla") for fault in (raising, crashing)
    )
    worker, limit = Worker(raises, tmp_path, profile=False), time.monotonic() + 300
    try:
        with pytest.raises(WorkerLost, match="out of time"):
            worker.receive(lambda: 0)
        assert worker.receive(lambda: limit)["jax"] == jax.__version__
        worker.send("compile", raises, 0)
        assert worker.receive(lambda: limit) == {"error": "ValueError: no such layer"}
        worker.send("compile", crashes, 0)
        with pytest.raises(WorkerLost, match="status 3"):
            worker.receive(lambda: limit)
    finally:
        worker.kill()


@pytest.mark.slow
def test_a_whole_run(tmp_path, capsys):
    path = tmp_path / "new folder" / "results.json"
    choice = ["--cases", "t 1D K16", "--sets", "transposed", "--contenders", "jcc", "xla"]
    assert main([*choice, "--tiny", "--no-warm", "--jobs", "2", "--output", str(path)]) == 0
    rows = {row["contender"]: row for row in json.loads(path.read_text())["rows"]}
    assert rows["jcc"]["agrees"]
    assert rows["jcc"]["route"] in capsys.readouterr().out
    clock = "device" if jax.default_backend() == "gpu" else "wall"
    assert [(row["clock"], row["jobs"], row["ms"] > 0) for row in rows.values()] == [(clock, 2, True)] * 2
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"rows": [rows["jcc"], {**rows["xla"], "case": "another"}]}))
    assert main([*choice, "--tiny", "--resume", "--output", str(path)]) == 0
    assert "1 of 1 rows ran" in capsys.readouterr().out
    resumed = json.loads(path.read_text())["rows"]
    assert (resumed[0], resumed[2]["contender"], resumed[2]["ms"] > 0) == (rows["jcc"], "xla", True)
    with pytest.raises(SystemExit):
        main([*choice, "--output", str(path)])
    assert "made with another --tiny" in capsys.readouterr().err


def test_the_sweep_follows_its_seed_and_has_every_family_and_type():
    layers, again, others = (case_sets(seed)["sweep"] for seed in (1, 1, 2))
    assert layers == again != others
    assert len({layer.name for layer in layers}) >= 200
    assert len({(layer.name.split()[0], layer.dtype) for layer in layers}) == 7 * 3
