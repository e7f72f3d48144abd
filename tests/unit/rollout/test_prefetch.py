import pytest
import torch

from grpo_ext.rollout.prefetch import RoundPrefetcher
from helpers.tiny import drop_time_metrics, flatten_weights, make_mixed_accuracy_reward, run_trainer


@pytest.mark.parametrize("algo", ["dapo", "gpg", "prime"])
def test_prefetched_and_serial_rounds_give_the_same_weights(algo, model_path, tmp_path):
    job, results = (algo, model_path()), []
    for prefetch_rounds in (False, True):
        # The correction would propagate the sampler's rounding, which depends on the size of its batch.
        settings = {"max_steps": 4, "prefetch_rounds": prefetch_rounds, "vllm_importance_sampling_correction": False}
        trainer, lines = run_trainer(
            *job, tmp_path / str(prefetch_rounds), make_mixed_accuracy_reward("0", "1", "2", "5"), **settings
        )
        results.append((flatten_weights(trainer.model), trainer.counters.prompts, drop_time_metrics(lines)))
    (serial_weights, serial_cursor, serial_lines), (weights, cursor, lines) = results
    assert torch.equal(weights, serial_weights)
    assert cursor == serial_cursor
    assert sum(line.pop("prefetched_tokens") for line in lines) > 0
    for line, expected in zip(lines, serial_lines, strict=True):
        assert line == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("expected_rounds", "max_batch_rounds", "sizes"),
    [(1, 8, [1, 1, 2, 4, 2]), (4, 8, [4, 4, 2]), (20, 3, [3, 3, 3, 1]), (5, 1, [1] * 10)],
)
def test_batches_follow_the_expected_rounds_within_both_limits(expected_rounds, max_batch_rounds, sizes):
    batches = []

    def sample_rounds(indices):
        batches.append(len(indices))
        return list(indices)

    prefetcher = RoundPrefetcher(sample_rounds, expected_rounds, max_batch_rounds, max_rounds=10)
    assert [prefetcher.get_round(index) for index in range(10)] == list(range(10))
    assert batches == sizes
