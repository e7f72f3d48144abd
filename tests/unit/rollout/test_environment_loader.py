import sys

import pytest

from grpo_ext.config.schema import EnvConfig
from grpo_ext.rollout.environment_loader import load_environment
from grpo_ext.validation import InputError

SOURCE = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from board import Board, Example

class Game:
    def __init__(self, size: int, board: Board | None = None):
        self.size = size

    def reset(self, example: Example, seed):
        return []

    def step(self, message): ...
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated eagerly before Python 3.14.")
def test_annotations_may_name_types_that_are_not_imported(tmp_path):
    (tmp_path / "annotated_game.py").write_text(SOURCE)
    environment = load_environment(EnvConfig(factory=f"{tmp_path}/annotated_game.py:Game", args={"size": 3}))
    assert environment.factory().size == 3


def test_a_repeated_tool_is_rejected():
    with pytest.raises(InputError, match="Two tools have the same name"):
        load_environment(EnvConfig(tools=["helpers.episodes:double"] * 2))
