"""The benchmarks' own logic. No test here depends on a measured time."""

import xml.etree.ElementTree as ElementTree

import pytest
import torch

from benchmarks import bench_random, bench_scaling, chart, pages, timing
from benchmarks.draw import verdict
from benchmarks.draw.dice import Draw


@pytest.mark.parametrize("family", bench_random.FAMILIES)
def test_drawn_cases_agree_with_their_peers(family, monkeypatch, capsys):
    monkeypatch.setattr(verdict, "FIRST_LOOK", (2, 0))
    monkeypatch.setattr(verdict, "LONGER_LOOK", (2, 0))
    count = 3 if family == "collectives" else 12  # its ranks do not see the patches
    options = f"--family {family} --count {count} --seed 1 --scale 1e-3 --interface python"
    bench_random.main([*options.split(), "--device", "cpu"])
    assert f"| {family} | python | {count} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    "wrong",
    [lambda x: 2.01 * x, lambda x: x + x.detach(), lambda x: 2 * x * torch.nan],
    ids=["value", "gradient", "NaN"],
)
def test_a_disagreement_stops_the_draw(wrong):
    draw = Draw("double", [torch.randn(9, requires_grad=True)], wrong, {"eager": lambda x: 2 * x})
    with pytest.raises(AssertionError, match="ours from python and the first peer differ"):
        verdict.judge(draw, ["python"], torch.float32, "cpu")


@pytest.mark.parametrize(
    ("looks", "behind"),
    [
        ([[2, 2, 2], [2, 2, 2]], True),
        ([[2, 2, 2], [1, 1, 1]], False),
        ([[2, 2, 2], [0.5, 1.2, 2]], False),
        ([[0.5, 0.5, 0.5]], False),
    ],
    ids=["twice", "once", "within the noise", "ahead"],
)
def test_what_counts_as_behind(looks, behind, monkeypatch):
    ours = iter(looks)

    def samples(loops, *_):
        return {name: next(ours) if name == "python" else [1, 1, 1] for name in loops}

    monkeypatch.setattr(verdict, "samples", samples)
    draw = Draw("negate", [torch.randn(9)], torch.neg, {"eager": torch.neg})
    [found] = verdict.judge(draw, ["python"], torch.float32, "cpu")
    assert found.behind == behind


def test_samples_leave_out_the_warm_up_and_spare_slow_steps(monkeypatch):
    costs, clock = {"fast": 1e-6, "slow": 1.0}, [0.0]

    def loop_of(name):
        setups = iter([30])

        def loop(calls):
            clock[0] += next(setups, 0) + calls * costs[name]

        return loop

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    seconds = timing.samples({name: loop_of(name) for name in costs}, "cpu", rounds=5)
    assert seconds == {"fast": pytest.approx([1e-6] * 5), "slow": pytest.approx([1] * 3)}


@pytest.mark.parametrize("case", bench_scaling.CASES, ids=lambda case: case[0])
def test_scaling_jobs_run(case):
    _, job, sizes, others = case
    step, _ = job(**dict.fromkeys(sizes, 6), **others)
    assert step() is not None


def test_pages_and_chart_keep_both_settings_and_the_losses(tmp_path, monkeypatch):
    def output_of(suite, device, huge_pages):
        return [
            "A machine.",
            "",
            "| case | torch_ext | eager | speed-up |",
            "| --- | --- | --- | --- |",
            f"| small | 2 | 1 | {0.25 if huge_pages else 0.5} |",
            "| large | 1 | 8 | 8 |",
            "",
            f"Mean: {1.41 if huge_pages else 2}",
        ]

    monkeypatch.setattr(pages, "output_of", output_of)
    page = pages.measure("minmax", "What it times.", "cpu")
    assert "| small | 2 | 1 | 0.5 | 2 | 0.25 |" in page
    assert "Mean: 2\n\nWith huge pages. Mean: 1.41\n" in page
    assert page.endswith("all cases is 1.41x.\n")
    (tmp_path / "minmax.md").write_text(page)
    speedups = pages.speedups(tmp_path)
    assert speedups == {"minmax": [0.5, 8], "minmax, huge pages": [0.25, 8]}
    elements = list(ElementTree.fromstring(chart.draw(speedups)))
    assert "2.0x, 1 of 2 below 1" in [element.text for element in elements]
    assert [e.get("d").count("M") for e in elements if e.get("stroke") == chart.BEHIND] == [1, 1]
