"""Tests of the confidence intervals against textbook cases and a seeded simulation, and of per-problem scores."""

import numpy as np
import pytest
from scipy import stats
from simulate_intervals import simulate_coverage

from grpo_ext.evals.scores import ScoredCompletion, compute_majority_vote_score, compute_problem_scores
from grpo_ext.report.statistics import compute_difference_interval, compute_mean_interval


@pytest.mark.parametrize("correct_count", [0, 1, 300, 999, 1000])
def test_one_seed_gives_wilsons_interval(correct_count):
    interval = compute_mean_interval(1.0 * (np.arange(1000) < correct_count)[None], is_fraction=True)
    wilson = stats.binomtest(correct_count, 1000).proportion_ci(method="wilson")
    assert interval == pytest.approx((correct_count / 1000, *wilson), abs=1e-4)


def test_seeds_alone_give_welchs_interval_and_problems_alone_the_paired_one():
    first, second = np.array([0.3, 0.5, 0.45, 0.6]), np.array([0.2, 0.22, 0.27, 0.1])
    welch = stats.ttest_ind(first, second[:3], equal_var=False).confidence_interval()
    assert compute_difference_interval(first[:, None], second[:3, None], False)[1:] == pytest.approx(welch)
    paired = stats.ttest_rel(first, second).confidence_interval(1 - 0.05 / 3)
    assert compute_difference_interval(first[None], second[None], False, comparison_count=3)[1:] == pytest.approx(
        paired
    )


def test_one_score_has_no_interval_and_a_few_unanimous_problems_are_not_significant():
    assert np.isnan(compute_mean_interval(np.array([[0.4]]), True)[1:]).all()
    assert compute_difference_interval(np.ones((3, 3)), np.zeros((3, 3)), True).low < 0
    assert compute_difference_interval(np.ones((3, 50)), np.zeros((3, 50)), True).low > 0.9


@pytest.mark.parametrize(
    ("problem_count", "spreads"), [(30, [2, 2, 2]), (256, [2, 2]), (256, [5, 5, 5]), (1000, [5, 2, 5])]
)
def test_intervals_of_three_seeds_have_nominal_coverage_and_false_positive_rate(problem_count, spreads):
    rates = simulate_coverage(problem_count, spreads, seeds=3, trials=1000)
    assert 0.93 <= rates["mean covered"] <= 0.98
    assert 0.93 <= rates["difference covered"] <= 0.985
    assert rates["any pair called"] <= 0.06


def make_completions(*answers):
    return [
        ScoredCompletion([], False, "", float(answer in ("1/2", "0.5", "\\frac{1}{2}")), answer) for answer in answers
    ]


def test_majority_vote_merges_equivalent_answers_skips_blanks_and_splits_ties():
    assert compute_majority_vote_score(make_completions("1/2", "0.5", "\\frac{1}{2}", "3", "3", "", "", "", "")) == 1
    assert compute_majority_vote_score(make_completions("1/2", "0.5", "1,000", "1000", "1000.0")) == 0
    assert compute_majority_vote_score(make_completions("1/2", "x + 1", "0.5", "x+1")) == 0.5
    assert compute_majority_vote_score(make_completions("", "")) == 0


def test_the_greedy_completion_is_excluded_from_sampled_metrics():
    scores = compute_problem_scores(make_completions("0.5", "3", "3", "3", "1/2"), has_greedy=True, is_accuracy=True)
    assert scores == {"greedy": 1, "avg": 0.25, "pass": 1, "maj": 0}
