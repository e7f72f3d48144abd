"""Tests of the rule that plans learning-rate trials and selects a rate."""

import numpy as np
import pytest
import yaml

from grpo_ext.report.learning_rates import LearningRateTrials, TrialResult, search_learning_rates

RATES = [1e-5, 3e-5, 1e-4]


def run_search(accuracies, rates=RATES, max_trials=None):
    """Return the trials and each round's rates. `accuracies` has each rate's percentages by seed; the last repeats."""
    rounds = []

    def run_trials(batch):
        rounds.append([trial.rate for trial in batch])
        scores = [accuracies[rate][min(seed_index, len(accuracies[rate]) - 1)] for rate, seed_index in batch]
        return [None if score is None else TrialResult(1.0 * (np.arange(400) < 4 * score), "a") for score in scores]

    return search_learning_rates(rates, max_trials, run_trials), rounds


def test_a_clear_interior_optimum_needs_one_trial_per_rate():
    trials, rounds = run_search({1e-5: [30], 3e-5: [60], 1e-4: [20]})
    assert (trials.select_rate(), rounds) == (3e-5, [RATES])


def test_only_tied_rates_get_more_seeds_which_can_reverse_the_selection():
    trials, rounds = run_search({3e-6: [10], 1e-5: [54, 30], 3e-5: [53, 55], 1e-4: [5]}, [3e-6, *RATES])
    assert (trials.select_rate(), rounds[1]) == (3e-5, [1e-5, 3e-5])
    assert trials.scores[1e-4] == [0.05]


@pytest.mark.parametrize(
    ("accuracies", "expected_rounds"),
    [
        ({1e-5: [5], 3e-5: [10], 1e-4: [40], 3e-4: [70], 1e-3: [None]}, [[3e-4], [1e-3]]),
        ({3e-6: [20], 1e-5: [60], 3e-5: [30], 1e-4: [10]}, [[3e-6]]),
    ],
)
def test_a_best_rate_at_the_edge_extends_the_grid_until_it_is_interior(accuracies, expected_rounds):
    trials, rounds = run_search(accuracies)
    assert rounds[1:] == expected_rounds
    assert trials.find_extension() is None


@pytest.mark.parametrize(("max_trials", "expected_count"), [(None, 7), (3, 3), (5, 5)])
def test_the_trial_limit_bounds_both_extensions_and_ties(max_trials, expected_count):
    rising = {rate: [10 * index] for index, rate in enumerate([*RATES, 3e-4, 1e-3, 3e-3, 1e-2])}
    trials, _ = run_search(rising, max_trials=max_trials)
    assert trials.trial_count == len(trials.scores) == expected_count
    assert trials.find_extension() > max(trials.scores)
    trials, _ = run_search({rate: [50] for rate in RATES}, max_trials=max_trials)
    assert (trials.trial_count, list(trials.scores), trials.select_rate()) == (expected_count, RATES, 1e-5)


def test_a_grid_extends_above_zero_but_not_below_it():
    assert run_search({0: [60], 1e-2: [10]}, [0, 1e-2])[1] == [[0, 1e-2]]
    assert run_search({0: [10], 1e-2: [60], 0.1: [10]}, [0, 1e-2])[1] == [[0, 1e-2], [0.1]]


def test_a_rate_that_fails_with_any_seed_is_selected_only_if_all_rates_fail_as_often():
    assert run_search({1e-5: [50], 3e-5: [52, None], 1e-4: [None], 3e-6: [5]})[0].select_rate() == 1e-5
    assert run_search({1e-5: [50, None], 3e-5: [52, None], 1e-4: [None]})[0].select_rate() == 3e-5
    trials, rounds = run_search({rate: [None] for rate in RATES})
    assert (trials.compute_means(), rounds) == ({}, [RATES])


def test_trials_are_restored_from_a_config_with_or_without_each_seeds_score():
    trials, _ = run_search({1e-5: [50, 52], 3e-5: [53], 1e-4: [None]})
    config = yaml.safe_load(yaml.safe_dump(trials.to_config()))
    assert LearningRateTrials.from_config(config) == trials
    del config["learning_rate_trials"]
    restored = LearningRateTrials.from_config(config)
    assert (restored.listed_rates, restored.select_rate(), restored.scores[1e-4]) == (RATES, 3e-5, [None])
    assert LearningRateTrials.from_config({}) is None
