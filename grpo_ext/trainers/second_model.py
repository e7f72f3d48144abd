"""The class with which an algorithm's `set_up` adds a second model."""

from collections.abc import Callable

from torch import nn

from grpo_ext.trainers.base import StepTrainer
from grpo_ext.training.second_model import SecondModelUpdater


class SecondModel(SecondModelUpdater):
    """A `SecondModelUpdater` that `trainer` prepares, saves and resumes. It keeps no reference to `trainer`."""

    def __init__(
        self,
        trainer: StepTrainer,
        name: str,
        build: Callable[[nn.Module], nn.Module],
        learning_rate: float,
        max_grad_norm: float,
    ) -> None:
        super().__init__(name, build, learning_rate, max_grad_norm)
        trainer.second_models.append(self)
