"""`JobSource`: the data, prompt and rewards of one source of a job. Only a mixture has more than one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from grpo_ext.config.mixture import name_source_in_errors
from grpo_ext.config.schema import TaskConfig
from grpo_ext.config.step_config import StepConfig
from grpo_ext.launch.datasets import filter_overlong_prompts, load_datasets
from grpo_ext.launch.rewards import build_reward_functions, check_environment_reward, resolve_reward_options
from grpo_ext.models.thinking import CLOSED_BLOCK_NOTE, asks_for_thinking
from grpo_ext.models.tokenization import render_prompts
from grpo_ext.rewards.arguments import EPISODE_ARGUMENTS
from grpo_ext.rewards.layout import FORMAT_TAGS
from grpo_ext.rewards.sources import CORRECTNESS_NAMES
from grpo_ext.rollout.environment_loader import LoadedEnvironment
from grpo_ext.trainers.arguments import check_dataset, get_reward_names


@dataclass
class JobSource:
    """A job calls the three methods that prepare a source in their order here, with its own checks between them."""

    name: str  # empty outside a mixture
    settings: TaskConfig
    rewards: list[Callable] = field(default_factory=list)
    datasets: dict[str, Dataset] = field(default_factory=dict)  # `train`, and `held out` if it is evaluated
    split_digest: str | None = None  # of the held-out questions, if they were taken from the training data
    first_prompt: str = ""  # after the chat template is applied
    notes: list[str] = field(default_factory=list)

    def build_rewards(self, args: StepConfig, environment: LoadedEnvironment | None) -> None:
        with name_source_in_errors(self.name):
            check_environment_reward(self.settings, environment)
            self.rewards = build_reward_functions(self.settings, args.accuracy_from)
        if self.settings.get_environment_reward():
            return  # the environment decides correctness
        if environment and environment.pool.gives_rewards:
            self.notes.append(
                "The environment's reward is added with weight 1; set reward.environment.weight to change it."
            )
        has_accuracy = not {*CORRECTNESS_NAMES, args.accuracy_from}.isdisjoint(get_reward_names(self.rewards))
        if args.learns_from_rewards and not has_accuracy:
            self.notes.append(f"The rewards are {', '.join(self.settings.reward)}; accuracy is not among them.")

    def load_data(self, split_version: int) -> None:
        def record_split(digest: str) -> None:
            self.split_digest = digest

        with name_source_in_errors(self.name):
            self.datasets = load_datasets(self.settings, self.notes, record_split, split_version)
            for split, dataset in self.datasets.items():
                check_dataset(
                    f"the {split} data", dataset, self.rewards, EPISODE_ARGUMENTS if self.settings.env.has_code else ()
                )

    def check_prompts(self, tokenizer: Any, args: StepConfig, context_length: int | None) -> None:
        def tokenize_prompts(prompts: list[Any]) -> list[list[int]]:
            return render_prompts(tokenizer, args, prompts)

        settings = self.settings
        self.first_prompt = render_prompts(tokenizer, args, [self.datasets["train"][0]["prompt"]], tokenize=False)[0]
        with name_source_in_errors(self.name):
            self.datasets = filter_overlong_prompts(
                self.datasets, settings, context_length, tokenize_prompts, self.notes
            )
        [prompt_ids] = tokenize_prompts([self.datasets["train"][0]["prompt"]])
        if tokenizer.unk_token_id in prompt_ids and tokenizer.unk_token not in self.first_prompt:
            self.notes.append(
                f"{prompt_ids.count(tokenizer.unk_token_id)} of the {len(prompt_ids)} tokens of the first prompt are "
                f"{tokenizer.unk_token}, because the model's vocabulary lacks their text; change model, data or prompt."
            )
        asks_for_tags = all(tag in self.first_prompt for tag in FORMAT_TAGS[::2])
        if {"format", "tag_count"} & settings.reward.keys() and not asks_for_tags:
            self.notes.append(
                "A reward expects <think> and <answer> tags, which the prompt does not ask for; set prompt=think."
            )
        is_block_closed = self.first_prompt.rstrip().endswith("</think>")
        is_asked_by_data = asks_for_thinking(self.datasets["train"][0]["prompt"]) and not asks_for_thinking(
            settings.prompt.model_dump(), settings.reward
        )
        if is_block_closed and is_asked_by_data:
            self.notes.append(CLOSED_BLOCK_NOTE)

    def dump_settings(self) -> dict[str, Any]:
        """Return this source's `data`, `prompt` and `reward` for config.yaml, with the rewards' default options."""
        sections = self.settings.model_dump(include={"data", "prompt", "reward"})
        for name, options in resolve_reward_options(self.settings).items():
            sections["reward"][name] |= options
        return sections

    def add_name(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text
