"""The schema of the `evaluate` command's settings. Their defaults are in conf/evaluate.yaml."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from grpo_ext.config.schema import (
    DataConfig,
    EnvConfig,
    ModelConfig,
    RolloutConfig,
    StrictModel,
    parse_command_config,
)
from grpo_ext.evals.tasks import TASKS
from grpo_ext.inference.model_source import ModelSource, find_model_sources, resolve_model_name
from grpo_ext.launch.environment_presets import expand_environment_preset
from grpo_ext.runs.config import split_source_configs
from grpo_ext.validation import (
    Count,
    Index,
    InputError,
    NonNegative,
    Positive,
    Seed,
    StopStrings,
    check_choice,
    unescape_newlines,
)

HELD_OUT = "held_out"  # the name of the task that holds a run's own held-out problems
SAMPLING_OVERRIDE_KEYS = ("temperature", "top_k", "top_p")
_REWARDS_THAT_NEED_TRUST = ("code", "judge")  # they run completions, or send them and a key to the run's URL
_NameList = Annotated[
    list[str], Field(min_length=1), BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]


class ScorerConfig(StrictModel):
    function: str


class EvalRewardConfig(StrictModel):
    accuracy: ScorerConfig


class EvalPromptConfig(StrictModel):
    """Overrides of the run's prompt. A key that is not set keeps the run's value."""

    system: str | None = None
    template: str | None = None


class EvalConfig(StrictModel):
    run: _NameList | None
    model: ModelConfig | None = None
    tasks: _NameList | None
    protocol: Literal["own", "lighteval"]
    greedy: bool
    num_generations: Index | None
    baseline: bool
    trust_run_code: bool
    seed: Seed
    output_dir: str | None
    rollout: RolloutConfig
    sampler_memory_gb: Positive | None
    vllm: dict[str, Any]
    data: dict[str, Any]  # the fields of `DataConfig` that the user set
    prompt: EvalPromptConfig | None = None
    reward: EvalRewardConfig | None = None
    env: EnvConfig | None = None
    preset_sections: dict[str, Any] = Field({}, exclude=True)  # what the `env` preset changes besides `env`
    max_completion_length: Count | None
    reward_timeout: NonNegative | None
    reward_retries: Index | None
    temperature: Positive | None
    top_k: Index | None
    top_p: Annotated[float, Field(gt=0, le=1)] | None
    stop_strings: Annotated[StopStrings, AfterValidator(lambda strings: list(map(unescape_newlines, strings)))] | None

    def get_overrides(self, *names: str) -> dict[str, Any]:
        values = self.model_dump(include=set(names), exclude_unset=True)
        return {name: value for name, value in values.items() if value is not None}

    def find_model_sources(self) -> list[ModelSource]:
        """Return the models that `model` or `run` selects, followed by each run's untrained model if `baseline`."""
        if self.model is not None:
            return list(map(self._check_reward_code, resolve_model_name(self.model.name, self.trust_run_code)))
        sources = [
            self._check_reward_code(source)
            for path in self.run or ()
            for source in find_model_sources(path, self.trust_run_code)
        ]
        untrained_by_run = {
            source.run.path.resolve() if source.run else source.weights: source.get_untrained_source()
            for source in sources
            if source.weights
        }
        return sources + [source for source in untrained_by_run.values() if source and self.baseline]

    def _check_reward_code(self, source: ModelSource) -> ModelSource:
        """Return `source`, or raise `InputError` if the evaluation would run its untrusted reward code.

        Benchmarks use the built-in verifier, and every other task uses the run's own reward functions.
        """
        functions = [
            reward.get("function") or f"reward={name}"
            for config in (source.config, *split_source_configs(source.config).values())
            for name, reward in config["reward"].items()
            if reward and (reward.get("function") or name in _REWARDS_THAT_NEED_TRUST)
        ]
        scores_only_benchmarks = self.tasks and HELD_OUT not in self.tasks and not self.data.get("path")
        if functions and self.reward is None and not scores_only_benchmarks:
            source.require_trust(f"its reward code ({', '.join(dict.fromkeys(functions))})")
        return source


def parse_eval_config(values: dict[str, Any]) -> EvalConfig:
    data_keys = [f"data.{name}" for name in DataConfig.model_fields if name not in ("name", "validation", "sources")]
    environment, sections = expand_environment_preset(values.get("env"))
    other_keys = [*data_keys, "model.name", *(f"env.{name}" for name in EnvConfig.model_fields)]
    other_keys.remove("data.task")  # a mistyped `task` means `tasks`
    settings = parse_command_config(EvalConfig, values | {"env": environment, "preset_sections": sections}, other_keys)
    for key in settings.data:
        check_choice("setting", f"data.{key}", data_keys)
    for task in settings.tasks or ():
        check_choice("task", task, [*TASKS, HELD_OUT])
    if (settings.run is None) == (settings.model is None):
        raise InputError(
            "Select the model to evaluate with exactly one of run=DIRECTORY, model=PRESET and "
            "model.name=HUB_ID_OR_DIRECTORY."
        )
    if settings.rollout.name == "vllm_server":
        raise InputError(
            "rollout=vllm_server is not supported in an evaluation, which cannot verify the weights that a server "
            "holds; set rollout=vllm or rollout=local."
        )
    if (world_size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise InputError(
            f"An evaluation runs in one process, but WORLD_SIZE is {world_size}. Start it without a launcher, and set "
            "vllm.tensor_parallel_size to use several GPUs."
        )
    if settings.protocol == "lighteval" and settings.reward is not None:
        raise InputError(
            f"reward.accuracy.function={settings.reward.accuracy.function} has no effect with protocol=lighteval, "
            "which scores with lighteval's metrics; remove one of the two settings."
        )
    return settings
