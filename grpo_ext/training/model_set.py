"""The models of a run, which the memory plan and the checkpoints both need."""

from dataclasses import dataclass

from torch import nn

from grpo_ext.distributed import ModelEngine
from grpo_ext.training.second_model import SecondModelUpdater


@dataclass
class ModelSet:
    policy: nn.Module
    reference: nn.Module | None  # None if there is no KL term, or if the policy without its adapter is the reference
    second_models: list[SecondModelUpdater]
    policy_engine: ModelEngine | None = None  # set when training begins

    def get_policy_engine(self) -> ModelEngine:
        assert self.policy_engine is not None, "training has not begun"
        return self.policy_engine

    def list_models(self) -> list[nn.Module]:
        references = [] if self.reference is None else [self.reference]
        return [self.policy, *references, *(second.model for second in self.second_models if second.is_prepared)]

    def list_engines(self) -> list[ModelEngine]:
        """Return the engines that exist, with the policy's first."""
        engines = [] if self.policy_engine is None else [self.policy_engine]
        return engines + [second.engine for second in self.second_models if second.is_prepared]

    def count_optimizer_steps(self) -> int:
        """Return how many optimizer steps any model has made in this process."""
        return sum(engine.step_count for engine in self.list_engines())
