"""Tests of the curves, the figures, the LaTeX tables and the page in a browser."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from grpo_ext import compare
from grpo_ext.report.comparison import compare_runs
from grpo_ext.report.curves import compute_curves
from grpo_ext.report.latex import escape_latex
from grpo_ext.report.rollout_samples import sample_rollouts
from grpo_ext.runs.directory import RunDirectory
from helpers.run_directories import HTML_INJECTION, write_rollouts, write_run, write_sweep

MARKUP_LABEL = r"_$\bad{$ 5% <b>&#^~[1]"


def test_a_curve_has_the_mean_and_the_interval_of_its_seeds_and_ends_at_the_values_in_the_table(run, tmp_path):
    write_sweep(tmp_path / "s", {"grpo": 0})
    curve = compute_curves(compare_runs([tmp_path]).groups[0].runs, ["entropy", "accuracy"])["accuracy"]
    mean, margin = np.arange(1, 5) / 10 + 0.01, 4.30265 * 0.01 / np.sqrt(3)
    expected = [[1, 2, 3, 4], [200, 400, 600, 800], [0.5, 1, 1.5, 2], mean, mean - margin, mean + margin]
    assert np.allclose(curve, expected)

    run("s", command=compare)
    [row], curves = pd.read_csv("s/comparison.csv").to_dict("records"), pd.read_csv("s/curves.csv")
    last_point = curves[curves.metric == "eval_accuracy"].iloc[-1]
    assert (last_point["mean"], last_point.generated_tokens) == pytest.approx((row["mean"], row["generated_tokens"]))


@pytest.mark.parametrize(("is_finished", "expected"), [(True, (750, 1.5)), (False, (1000, 2))])
def test_a_long_curve_ends_at_the_last_values_of_seeds_of_unequal_length(is_finished, expected, tmp_path):
    for seed, step_count in enumerate((500, 1000)):
        write_run(tmp_path / str(seed), seed=seed, steps=0, max_steps=2000)
        for step in range(1, step_count + 1):
            line = {"step": step, "tokens": (seed + 1) * (step == step_count), "sparse": None if step % 2 else 1}
            RunDirectory(tmp_path / str(seed)).add_metrics(line)
    runs = compare_runs([tmp_path], all_finished=is_finished).groups[0].runs
    curve, sparse_curve = compute_curves(runs, ["tokens (metric)", "sparse", "missing"]).values()
    assert (len(curve.mean), curve.step[0], (curve.step[-1], curve.mean[-1])) == (100, 1, expected)
    assert (sparse_curve.mean == 1).all()


def test_figures_have_legends_and_keep_labels_as_text(run, tmp_path):
    write_sweep(tmp_path / "s", {MARKUP_LABEL: 1, "grpo": 0}, seeds=2)
    with pytest.raises(SystemExit, match=r"entropi.*entropy"):
        run("s", "--figures", "entropi", command=compare)
    Path("s/figures").mkdir()
    Path("s/figures/ranking-2.svg").write_text("an earlier figure by grpo_ext")
    Path("s/figures/ranking-3.svg").write_text("mine")
    run("s", "--figures", "step_time", "--x-axis", "tokens", "--rollout-steps", "7", "9", command=compare)
    assert [path.name for path in Path("s/figures").glob("ranking-*")] == ["ranking-3.svg"]
    assert "--rollout-steps 7 9 selects no stored rollout" in Path("s/comparison.md").read_text()
    for name, label in (("score", "held-out accuracy"), ("metrics", "step_time"), ("ranking", "one seed")):
        path = Path("s/figures", name)
        assert {MARKUP_LABEL, "grpo", label} <= set(ElementTree.parse(path.with_suffix(".svg")).getroot().itertext())
        assert b"/Type3" not in path.with_suffix(".pdf").read_bytes()
        assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "step_time" in set(pd.read_csv("s/curves.csv").metric)
    Path("s/figures/ranking.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"ranking\.png is not from a comparison"):
        run("s", "--figures", "kl", command=compare)


def test_a_run_that_has_not_finished_its_first_step_has_a_report(run, tmp_path):
    write_run(tmp_path / "run", steps=-1)
    (tmp_path / "run/metrics.jsonl").touch()
    run("run", "--figures", command=compare)
    assert "Not finished" in Path("run/report.html").read_text()


def test_latex_escapes_every_special_character():
    expected = (
        r"\_\$\textbackslash{}bad\{\$ 5\% \textless{}b\textgreater{}\&\#"
        r"\textasciicircum{}\textasciitilde{}{[}1{]}"
    )
    assert escape_latex(MARKUP_LABEL) == expected
    assert escape_latex("[-1.5]\n\n1e-5 --x") == "{[}$-$1.5{]} 1e-5 -{}-x"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_the_latex_tables_compile(run, tmp_path):
    write_sweep(tmp_path / "s", {MARKUP_LABEL: 1, r"[x] \input{missing}": 0, "*`|\x1b": 0}, seeds=2)
    run("s", command=compare)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{s/comparison}\end{document}")
    result = subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "paper"], capture_output=True, check=False)
    assert result.returncode == 0, result.stdout


def test_the_sample_of_rollouts_is_bounded_and_falls_back_to_the_preview(tmp_path):
    write_sweep(tmp_path, {"grpo": 0}, seeds=2)
    write_rollouts(tmp_path / "0", range(1, 5), lambda index: {"completion": "x" * 10_000}, prompt_count=200)
    (tmp_path / "0/rollouts/step-000003.parquet").write_bytes(b"")  # as after a power failure
    record = {"split": "train", "prompt": "1+1=", "completion": "2", "extra": {"accuracy_verdict": "right"}}
    RunDirectory(tmp_path / "1").add_completions({"step": step} | record for step in range(1, 5))
    stored, preview = sample_rollouts(dict.fromkeys(compare_runs([tmp_path]).groups[0].runs, ""), (2, 4))
    assert {row["step"] for row in stored["rows"]} == {2, 4}
    assert 1e6 < sum(len(row["completion"]) for row in stored["rows"]) < 2e6
    assert [(row["step"], row["verdict"]) for row in preview["rows"]] == [(2, "right"), (3, "right"), (4, "right")]


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires Chromium")
def test_an_offline_browser_plots_any_metric_filters_rollouts_and_executes_no_injected_script(run, tmp_path):
    write_sweep(tmp_path / "s", {'<a href="x">': 1, "grpo": 0}, seeds=2)
    for step in range(5, 105):
        RunDirectory(tmp_path / "s/0").add_metrics({"step": step, HTML_INJECTION: step % 2})
    rows = [
        {"completion": HTML_INJECTION, "reward": reward, "verdict": verdict}
        for reward, verdict in ((1.0, "right"), (0.7 - 0.2, "wrong"), (0.0, "wrong"))
    ]
    write_rollouts(tmp_path / "s/0", range(1, 5), lambda index: rows[index], prompt_count=3)
    run("s", command=compare)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(offline=True, viewport={"width": 1300, "height": 4000}), []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(180_000)
        page.goto((tmp_path / "s/report.html").as_uri())
        page.locator(".js-plotly-plot").nth(10).wait_for()
        assert page.locator(".chart").count() == page.locator(".js-plotly-plot").count()

        page.select_option("[name=metric]", label=HTML_INJECTION)
        raw, smoothed = page.evaluate("document.getElementById('explorer').data.map((trace) => trace.y)")
        assert raw == [1, 0] * 50 and (smoothed[0], smoothed[-1]) == (1, 0) and smoothed[50] == 3 / 5
        page.select_option("[name=run]", label='<a href="x">: s/0')
        counts = [page.locator(".rollout").count()]
        for name, value in (("minStep", "3"), ("minReward", "0.5")):
            page.fill(f"[name={name}]", value)
            counts.append(page.locator(".rollout").count())
        page.select_option("[name=verdict]", "wrong")
        assert counts == [20, 12, 8]
        assert page.locator(".rollout > td > pre").all_text_contents() == [HTML_INJECTION] * 4
        assert (page.title(), errors, page.locator("img").count()) == ("4 runs in 2 arms", [], 0)


@pytest.mark.parametrize(("peak", "expected_labels"), [(0.9, {"0.2", "0.8"}), (200, {"1", "10", "100"})])
def test_a_rare_spike_does_not_flatten_a_figure(peak, expected_labels, run, tmp_path):
    write_run(tmp_path / "run", steps=0, max_steps=60)
    for step in range(1, 61):
        RunDirectory(tmp_path / "run").add_metrics({"step": step, "kl": peak if step == 30 else step / 200})
    run("run", "--figures", "kl", command=compare)
    assert expected_labels <= set(ElementTree.parse("run/figures/metrics.svg").getroot().itertext())
