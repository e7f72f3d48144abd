"""Scorer identities, and their compatibility with the source digests that earlier runs stored.

The expected digests were computed by commit 3547901. Stored runs contain them, so they must never be updated.
"""

import inspect
import runpy
from functools import partial

import pytest
from trl.rewards import get_repetition_penalty_reward

from grpo_ext import rewards
from grpo_ext.rewards.calls import wrap_reward_function
from grpo_ext.rewards.identity import (
    SCORER_VERSIONS,
    compute_source_digest,
    identify_scorer,
    remove_built_in_arguments,
    upgrade_identity,
)
from grpo_ext.rewards.local_modules import is_local_file
from grpo_ext.training.scorer_history import build_reward_record

USER_SOURCE = '''\
def score(completions, **kwargs):
    """Return 1."""
    return [1.0] * len(completions)  # constant


class Scorer:
    def __call__(self, completions, **kwargs):
        return [0.0] * len(completions)
'''


@pytest.mark.parametrize(
    ("name", "scorer"),
    [
        ("accuracy_reward", rewards.accuracy_reward),
        ("format_reward", rewards.format_reward),
        ("tag_count_reward", rewards.tag_count_reward),
        ("length_reward", rewards.length_reward),
        ("cosine_reward", rewards.get_cosine_reward(8)),
        ("repetition_penalty_reward", get_repetition_penalty_reward()),
    ],
)
def test_a_built_in_scorer_is_identified_by_its_explicit_version(name, scorer, monkeypatch):
    monkeypatch.setitem(SCORER_VERSIONS, name, 7)
    for function in (scorer, wrap_reward_function(scorer, "renamed")):
        assert remove_built_in_arguments(identify_scorer(function)) == f"{name}@7"


def test_editing_a_built_in_scorers_docstring_does_not_change_its_identity():
    original = rewards.accuracy_reward
    namespace = dict(original.__globals__)
    exec(inspect.getsource(original).replace('"""', '"""Edited. ', 1), namespace)
    edited = namespace["accuracy_reward"]
    assert edited.__doc__ != original.__doc__
    assert identify_scorer(edited) == identify_scorer(original)


def test_a_tolerance_is_part_of_the_accuracy_rewards_identity():
    assert rewards.get_accuracy_reward() is rewards.accuracy_reward
    identities = [identify_scorer(rewards.get_accuracy_reward(tolerance)) for tolerance in (None, 0.01, 0.02)]
    assert len(set(map(remove_built_in_arguments, identities))) == 3


@pytest.mark.parametrize(
    ("scorer", "first_identity", "expected_steps"),
    [(rewards.accuracy_reward, "accuracy_reward@1", [0, 5]), (rewards.format_reward, "format_reward@1", [0])],
)
def test_resuming_a_run_without_a_history_records_a_newer_scorer_version(scorer, first_identity, expected_steps):
    history = build_reward_record([scorer], [identify_scorer(scorer)], {"reward_code": None}, 5)["reward_history"]
    assert [entry["from_step"] for entry in history] == expected_steps
    assert history[0]["scorers"] == [first_identity]


def test_the_digest_of_the_cosine_rewards_arguments_is_stable():
    assert identify_scorer(rewards.get_cosine_reward(8)).endswith("(8649fc765de619b6)")


@pytest.mark.parametrize(
    ("stored_digest", "built_in_names", "expected"),
    [
        ("17d8b20d613dca97", [], "accuracy_reward@1"),
        ("7edec716fa085f6e", [], "format_reward@1"),
        ("ed164f06f68483b5", [], "tag_count_reward@1"),
        ("be54aa0f781448e4", [], "length_reward@1"),
        ("85f881da82463c18", [], "cosine_reward@1"),
        ("265faa1ecd316e7c", [], "lighteval@1"),
        ("1519e0af11498c81", ["repetition_penalty_reward"], "repetition_penalty_reward@1"),
        ("0ccc62af0370d5c4", [], "0ccc62af0370d5c4"),  # a user's function
    ],
)
def test_stored_digests_of_built_in_scorers_map_to_version_1(stored_digest, built_in_names, expected):
    assert upgrade_identity(stored_digest, built_in_names) == expected


def test_the_source_digest_of_user_functions_matches_stored_runs(tmp_path):
    path = tmp_path / "user_rewards.py"
    path.write_text(USER_SOURCE)
    namespace = runpy.run_path(str(path), run_name="user_rewards")
    function, instance = namespace["score"], namespace["Scorer"]()
    built_in_scorers = [rewards.accuracy_reward, get_repetition_penalty_reward()]

    assert compute_source_digest(built_in_scorers) is None
    assert compute_source_digest([function]) == "0ccc62af0370d5c4"
    assert compute_source_digest([function, *built_in_scorers]) == "0ccc62af0370d5c4"
    assert compute_source_digest([wrap_reward_function(function, "renamed")]) == "0ccc62af0370d5c4"
    assert compute_source_digest([partial(function)]) == "4a58350bef26caa0"
    assert compute_source_digest([instance]) == "bec3283ac5e872cc"
    assert compute_source_digest([wrap_reward_function(instance, "renamed")]) == "cc497071ab0e3cb0"
    assert compute_source_digest([function, instance]) == "975477d7d90505e0"


def test_a_package_from_pip_install_target_is_not_local_code(tmp_path):
    """Otherwise every run would parse each library on `PYTHONPATH` that its reward function's module imports."""
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/core.py,sha256=abc,12\n")
    assert not is_local_file(str(tmp_path / "library/core.py"))
    assert is_local_file(str(tmp_path / "my_rewards.py"))
