"""Tests of the verdicts, the sample sizes and the cost of a target, on runs with known scores and in simulation."""

import json

import numpy as np
import pytest
import yaml
from simulate_verdicts import SCENARIOS, simulate_studies

from grpo_ext import compare
from grpo_ext.report.comparison import compare_runs
from grpo_ext.report.learning_rates import LearningRateTrials
from grpo_ext.report.statistics import compute_difference_interval, estimate_sample_size
from grpo_ext.report.tables import build_ranking_tables, format_conclusion
from grpo_ext.report.targets import Cost, estimate_median_cost
from grpo_ext.runs.directory import find_runs
from helpers.run_directories import write_run, write_scores, write_sweep

RATES = [1e-5, 3e-5, 1e-4]
UNRESOLVED = "learning rate unresolved: no verdict"


def update_configs(path, values):
    for directory in find_runs(path):
        directory.config_path.write_text(yaml.safe_dump(directory.read_config() | values))


def update_steps(path, values):
    """Add `values` to the metrics of each training step of the runs in `path`."""
    for directory in find_runs(path):
        lines = [line | values if "step_time" in line else line for line in directory.read_metrics()]
        directory.metrics_path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def compare_two_arms(path, **options):
    """Return the verdict, the conclusion, and each table's rows by its title."""
    [ranking] = compare_runs([path], **options).rankings
    tables = {table.title: table.rows for table in build_ranking_tables(ranking)}
    return ranking.differences[0].verdict, format_conclusion(ranking), tables


@pytest.fixture
def sweep(tmp_path):
    """Return a sweep in which ppo scores about 83% and grpo about 50%."""
    write_sweep(tmp_path / "ppo", {"ppo": 1})
    write_sweep(tmp_path / "grpo", {"grpo": 0})
    return tmp_path


@pytest.mark.parametrize(
    ("ppo_scores", "grpo_scores", "grpo_digest", "expected"),
    [
        ([[0.4], [0.83], [0.2]], [[0.2], [0.5], [0.1]], "a", "ppo is better"),
        ([[0.4], [0.83], [0.2]], [[0.2], [0.5], [0.1]], "b", "ppo is better"),
        ([[0.82, 0.83], [0.83, 0.84], [0.2]], [[0.5, 0.49], [0.5, 0.51], [None]], "a", "ppo is better"),
        ([[0.4], [0.83], [0.2]], [[0.5, 0.49], [0.5, 0.51], [0.1]], "b", UNRESOLVED),  # on other validation problems
        ([[0.4], [0.83], [0.2]], [[0.81], [0.82], [0.1]], "a", UNRESOLVED),  # the loser's tied rate is not beaten
        ([[0.7, 0.3], [0.9, 0.76], [0.2]], [[0.2], [0.55], [0.1]], "a", UNRESOLVED),  # the winner's tied rate loses
        ([[0.4], [0.83], [0.2]], [[0.1], [0.3], [0.5]], "a", UNRESOLVED),  # the loser still improves at the edge
        ([[0.2], [0.4], [0.83]], [[0.2], [0.5], [0.1]], "a", "ppo is better"),
    ],
)
def test_a_winner_must_win_at_every_tied_rate(ppo_scores, grpo_scores, grpo_digest, expected, sweep):
    for name, scores, digest in (("ppo", ppo_scores, "a"), ("grpo", grpo_scores, grpo_digest)):
        trials = LearningRateTrials(RATES, dict(zip(RATES, scores, strict=True)), 400, digest)
        update_configs(sweep / name, trials.to_config())
    verdict, conclusion, _ = compare_two_arms(sweep)
    assert verdict == expected
    assert ("It is better than grpo" in conclusion) == (expected != UNRESOLVED)


def test_a_sweep_that_stored_one_score_per_rate_gets_no_winner_from_a_tie(sweep):
    update_configs(sweep / "ppo", {"learning_rate_scores": {"1e-05": 0.4, "3e-05": 0.55, "0.0001": None}})
    update_configs(sweep / "grpo", {"learning_rate_scores": {"1e-05": 0.543, "3e-05": 0.535, "0.0001": 0.1}})
    verdict, _, tables = compare_two_arms(sweep)
    assert verdict == UNRESOLVED
    assert [row[1:] for row in tables["Learning rates"][2:]] == [
        ["0.0001", "failed", "worse"],
        ["1e-05", "54.3", "selected, at the edge"],
        ["3e-05", "53.5", "tied"],
        ["0.0001", "10.0", "worse"],
    ]


def test_a_far_worse_rate_is_not_tied_in_the_report_of_one_run(sweep):
    trials = LearningRateTrials(RATES, dict(zip(RATES, [[0.65], [0.715, 0.666], [0.328]], strict=True)), 512, "a")
    update_configs(sweep / "ppo", trials.to_config())
    [ranking] = compare_runs([sweep / "ppo" / "0"]).rankings
    assert [row[-1] for row in build_ranking_tables(ranking)[1].rows] == ["tied", "selected", "worse"]


@pytest.mark.parametrize("metrics", [{"grad_norm": 0.0}, {"grad_norm": 0.3, "reward": 0, "frac_reward_zero_std": 1.0}])
def test_an_arm_without_a_learning_signal_gets_no_verdict(metrics, sweep):
    update_steps(sweep / "grpo" / "0", metrics)
    assert compare_two_arms(sweep)[0] == "ppo is better"
    assert f"No learning signal in {sweep / 'grpo' / '0'}:" in compare_runs([sweep]).notes[0]
    update_steps(sweep / "grpo", metrics)
    verdict, conclusion, _ = compare_two_arms(sweep)
    assert verdict == "no learning signal: no verdict"
    assert conclusion.endswith("There is no verdict against grpo, which had no learning signal.")
    update_steps(sweep, metrics)
    assert compare_two_arms(sweep)[1].startswith("No arm had a learning signal")


def test_the_verdict_states_unequal_budgets(sweep):
    update_steps(sweep / "ppo", {"generated_tokens": 800})
    update_configs(sweep / "ppo", {"learning_rate_scores": {"1e-05": 0.4, "3e-05": 0.8}})
    verdict, conclusion, _ = compare_two_arms(sweep)
    budgets = "ppo generated 4.0 times as many tokens as grpo, and the learning rate was not searched for grpo"
    assert verdict == f"ppo is better, but {budgets}"
    assert budgets in conclusion


def simulate_rewards(rng, seed_count, problem_count, mean=0.0):
    effects = rng.normal(mean, 0.05, (seed_count, 1)) + rng.normal(0, 0.1, problem_count)
    return effects + rng.normal(0, 0.3, effects.shape)


def test_the_suggested_number_of_seeds_has_the_stated_power():
    rng = np.random.default_rng(0)
    pilot = [simulate_rewards(rng, 500, 200) for _ in range(2)]
    size = estimate_sample_size(*pilot, 0.08, False, comparison_count=3)
    studies = [[simulate_rewards(rng, *size, mean) for mean in (0.08, 0)] for _ in range(400)]
    assert size.problem_count == 200
    assert 0.74 < np.mean([compute_difference_interval(*study, False, 3).low > 0 for study in studies]) < 0.9
    assert estimate_sample_size(*pilot, 0.02, False).problem_count > 200  # the problems alone give an error of 0.01
    assert estimate_sample_size(*pilot, 0.001, False) is None


def test_no_detectable_difference_comes_with_the_seeds_or_problems_that_a_gap_needs(run, tmp_path):
    write_sweep(tmp_path, {"grpo": 0, "gpg": 0})
    _, conclusion, tables = compare_two_arms(tmp_path, gap=3)
    seeds = tables["Differences"][0][-1]
    assert conclusion.endswith(f"gap of 3 points with 80% power, each arm would need about {seeds}.")
    assert compare_two_arms(tmp_path, gap=30)[1].endswith("these seeds are already enough.")
    assert "the 400 problems are the limit" in compare_two_arms(tmp_path, gap=0.5)[1]
    with pytest.raises(SystemExit, match="--gap=0 is invalid"):
        run(".", "--gap", "0", command=compare)


def test_the_cost_of_a_target_is_interpolated_and_censored_at_the_budget(sweep):
    for directory in find_runs(sweep):
        accuracies = {0: 0.2, 2: 0.4, 4: 1.0} if directory.path.parent.name == "ppo" else {0: 0.2, 2: 0.3, 4: 0.4}
        write_scores(directory.path, accuracies)
    assert compare_two_arms(sweep, target=70)[2]["Cost to reach accuracy 70.0%"] == [
        ["ppo", "3 of 3", "600 [300, 900]", "1.50 [1.50, 1.50]", "75%"],
        ["grpo", "0 of 3", ">800 [>400, >1,200]", ">2.00 [>2.00, >2.00]", "75%"],
    ]
    [ranking] = compare_runs([sweep]).rankings
    best = ranking.entries[0]
    assert ranking.target == pytest.approx((best.untrained_mean + best.mean.value) / 2, abs=1e-3)


def test_the_cost_of_a_target_covers_only_the_ranked_problems_and_the_final_scorer(sweep):
    for directory in find_runs(sweep):
        write_scores(directory.path, {0: 0.1, 2: 0.2, 4: 0.4})
    write_scores(sweep / "ppo" / "0", {0: 0.2, 2: 0.4, 4: 0.8}, excluded=range(200, 400))
    rows = compare_two_arms(sweep, target=60)[2]["Cost to reach accuracy 60.0%"]
    assert [row[1:3] for row in rows] == [["3 of 3", "600 [300, 900]"]] * 2

    scores_path = sweep / "grpo" / "0" / "held_out_scores.jsonl"
    scores_path.write_text(scores_path.read_text().replace('"j"', '"earlier"', 2))
    rows = compare_two_arms(sweep, target=60)[2]["Cost to reach accuracy 60.0%"]
    assert ["grpo", "–", "–", "–", "–"] in rows


def test_the_verdict_and_the_table_state_that_runs_are_missing(sweep):
    write_run(sweep / "ppo" / "diverged", "ppo", seed=3, steps=2)
    verdict, conclusion, _ = compare_two_arms(sweep)
    caveat = "there are final scores for only 3 of the 4 runs of ppo"
    assert verdict == f"ppo is better, but {caveat}"
    assert caveat in conclusion and caveat in build_ranking_tables(compare_runs([sweep]).rankings[0])[0].caption


def test_a_run_that_trained_only_its_critic_gets_no_verdict(sweep):
    update_steps(sweep, {"update_time": 1})
    update_steps(sweep / "grpo", {"grad_norm": 0.3})
    assert compare_two_arms(sweep)[0] == "no learning signal: no verdict"


def test_runs_that_miss_the_target_stay_in_the_median():
    reached, missed = [Cost(value, False) for value in range(1, 10)], Cost(20, True)
    assert estimate_median_cost([*reached[:3], missed, missed]) == (reached[2], reached[0], missed, 15 / 16, 3)
    assert estimate_median_cost([*reached[:2], missed, missed]).median == (11, True)
    assert estimate_median_cost([*reached[1:3], Cost(1, True)]).median == (2, True)  # it may be 2 or 3
    assert estimate_median_cost([*reached, missed])[:4] == (
        (5.5, False),
        reached[1],
        reached[8],
        pytest.approx(0.9785, 1e-4),
    )


def test_identical_algorithms_are_rarely_called_different_with_learning_rate_selection():
    scenario = SCENARIOS["sharp, noisy seeds"]
    null = simulate_studies(scenario, arm_count=2, gap=0, study_count=300)
    assert null["current"] <= 0.05 < 0.1 < null["baseline"]
    assert simulate_studies(scenario, arm_count=2, gap=20, study_count=60)["current"] > 0.8
