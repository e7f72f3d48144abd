"""The schema of the command-line settings. Their defaults are in conf/, or in the trainer's config class."""

from collections.abc import Collection, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from grpo_ext.config.defaults import DEFAULT_COMPLETION_LENGTH
from grpo_ext.config.fields import FIELDS
from grpo_ext.config.groups import list_config_groups, read_built_in_config
from grpo_ext.validation import (
    Count,
    Finite,
    Index,
    InputError,
    NonNegative,
    Positive,
    Seed,
    make_invalid_value_error,
    make_unknown_name_error,
    validate_value,
)

ENVIRONMENT_REWARD = "environment"  # its key under `reward`


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class AlgoConfig(StrictModel):
    model_config = ConfigDict(extra="allow")  # other keys are fields of the algorithm's config class
    name: str
    trainer_class: str | None = None  # `module:Class`, for an algorithm that is not built in


class ModelConfig(StrictModel):
    name: str
    to_fit: dict[str, Any] | None = None  # the trainer's defaults for full fine-tuning without sharding


class DataConfig(StrictModel):
    name: str
    path: str | None
    subset: str | None = None
    task: str | None = None  # with `data=reasoning_gym`
    task_args: dict[str, Any] | None = None  # the options of that task's generator
    question_column: str = "question"
    answer_column: str = "answer"
    eval_size: Count | None = 256
    max_prompt_length: Count | None = None
    drop_unusable: bool = False
    decimal_comma: bool | None = None
    validation: bool = False  # evaluate on problems held out of the training split, instead of on the test split
    sources: dict[str, "SourceConfig"] | None = None  # of a mixture; the other keys are then their defaults


class PromptConfig(StrictModel):
    system: str | None
    template: str | None = None  # builds the question from a row's columns


class RewardConfig(StrictModel):
    model_config = ConfigDict(extra="allow")  # other keys are settings of a built-in reward
    weight: Finite = 1.0
    function: str | None = None  # `file.py:name` or `module:name`, for a user-defined reward
    args: dict[str, Any] | None = None  # keyword arguments of `function`


class SourcePromptConfig(PromptConfig):
    system: str | None = None


class SourceConfig(DataConfig):
    """One source of a mixture. A key that is not set has the job's value."""

    name: str = ""
    path: str | None = None
    weight: Positive = 1.0  # relative to those of the other sources, in prompts
    prompt: SourcePromptConfig | None = None
    reward: dict[str, RewardConfig] | None = None


DataConfig.model_rebuild()


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


class EnvConfig(StrictModel):
    """The tools and the environment of multi-turn episodes. A limit that is None has the trainer's default."""

    name: str = "none"  # of the preset
    factory: str | None = None  # `file.py:Class` or `module:Class`
    args: dict[str, Any] | None = None  # keyword arguments of `factory`
    tools: Annotated[list[str], BeforeValidator(_wrap_in_list)] = []  # each `file.py:function` or `module:function`
    max_turns: Count | None = None
    max_tokens: Count | None = None
    timeout: NonNegative | None = None
    max_concurrency: Count | None = None
    threads: bool | None = None

    @property
    def has_code(self) -> bool:
        return bool(self.factory or self.tools)

    def check_unused_keys(self) -> None:
        if self.args and not self.factory:
            raise InputError(
                f"env.args.{next(iter(self.args))} has no effect without env.factory; set it, or remove it."
            )
        if not self.has_code and (keys := list(self.model_dump(exclude={"args"}, exclude_defaults=True))):
            raise InputError(
                f"env.{keys[-1]} has no effect without env.factory or env.tools; set one, or choose a preset with env=."
            )

    def get_trainer_fields(self) -> dict[str, Any]:
        """Return the limits that are set, under their names in the trainer's config."""
        values = {f"env.{key}": value for key, value in self.model_dump(exclude_none=True).items()}
        return {
            name: values[spec.cli_key]
            for name, spec in FIELDS.items()
            if spec.cli_key in values and not spec.is_indirect
        }

    def dump_code(self) -> dict[str, Any] | None:
        """Return the section `env` of config.yaml, if there is one. The limits are among the trainer's arguments."""
        name = {} if self.name == "none" else {"name": self.name}
        return name | self.model_dump(include={"factory", "args", "tools"}) if self.has_code else None


class RolloutConfig(StrictModel):
    name: Literal["auto", "local", "vllm", "vllm_server"]


class DistributedConfig(StrictModel):
    name: str


class LoraAdapterConfig(StrictModel):
    """The adapter's settings. Except for `name`, they are arguments of `peft.LoraConfig`."""

    name: Literal["lora", "qlora"]
    r: Count
    lora_alpha: Count
    target_modules: str | list[str]


class NoAdapterConfig(StrictModel):
    name: Literal["none"]


class LoggerConfig(StrictModel):
    name: str
    project: str | None = None
    group: str | None = None  # in a sweep, by default the name of its directory


class TaskConfig(StrictModel):
    """The model, data, prompt, rewards and environment: the settings that evaluation shares with training."""

    model: ModelConfig
    data: DataConfig
    prompt: PromptConfig
    reward: dict[str, RewardConfig]
    env: EnvConfig = EnvConfig()
    max_completion_length: Count
    eval_every: Index

    def get_environment_reward(self) -> RewardConfig | None:
        """Return the settings of the environment's reward, if `reward` lists it."""
        reward = self.reward.get(ENVIRONMENT_REWARD)
        return reward if reward and reward.function is None else None


class TrainConfig(TaskConfig):
    algo: AlgoConfig
    rollout: RolloutConfig
    peft: NoAdapterConfig | LoraAdapterConfig = Field(discriminator="name")
    distributed: DistributedConfig
    logger: LoggerConfig

    steps: Count
    prompts_per_step: Count
    max_generated_tokens: Count | None = None
    num_generations: int
    learning_rate: NonNegative | None
    learning_rates: list[NonNegative] = Field([], exclude=True)  # search candidates, from a `learning_rate` list
    max_learning_rate_trials: Count | None = None
    tuning_dir: str | None = Field(None, exclude=True)  # for the search's trials; shared by a sweep's jobs
    sweep_name: str | None = Field(None, exclude=True)
    has_default_length: bool = Field(False, exclude=True)  # whether `max_completion_length` was left unset
    seed: Seed
    output_dir: str
    remote_dir: str | None = None
    save_every: Index
    schedule: dict[str, Any] | None = None  # validated by the trainer's config
    trainer: dict[str, Any]
    for_algo: dict[str, dict[str, Any]] = {}  # by algorithm, the fields that apply only if it is selected


class UnknownKeyError(InputError):
    """An unknown key. The caller adds the suggestion, because the valid keys depend on the algorithm."""

    def __init__(self, key: str) -> None:
        super().__init__(f"Unknown setting '{key}'.")
        self.key = key


def parse_train_config(values: dict[str, Any]) -> TrainConfig:
    if internal_keys := [name for name, field in TrainConfig.model_fields.items() if field.exclude and name in values]:
        raise UnknownKeyError(internal_keys[0])
    if isinstance(values.get("reward"), dict):
        if values["reward"].get(ENVIRONMENT_REWARD, {}) is None and (values.get("env") or {}).get("factory"):
            raise InputError("reward.environment=null cannot remove the environment's rewards; set its weight to 0.")
        values = values | {"reward": _select_enabled_rewards(values["reward"])}
    if isinstance(data := values.get("data"), dict) and isinstance(sources := data.get("sources"), dict):
        values = values | {"data": data | {"sources": _select_enabled_sources(sources)}}
    if isinstance(rates := values.get("learning_rate"), list):
        rates = sorted({validate_value("learning_rate", rate, NonNegative) for rate in rates})
        if len(rates) < 2:
            raise InputError(
                f"learning_rate={rates} has too few distinct values to search; give a number, or two or more."
            )
        values = values | {"learning_rate": rates[0], "learning_rates": rates}
    if values.get("max_completion_length") is None:
        values = values | {"max_completion_length": DEFAULT_COMPLETION_LENGTH, "has_default_length": True}
    settings = validate_config(TrainConfig, values)
    settings.env.check_unused_keys()
    _check_trial_limit(settings)
    return settings


def _check_trial_limit(settings: TrainConfig) -> None:
    limit, rate_count = settings.max_learning_rate_trials, len(settings.learning_rates)
    if limit is not None and not rate_count:
        raise InputError(f"max_learning_rate_trials={limit} has no effect unless learning_rate is a list; unset it.")
    if limit is not None and limit < rate_count:
        raise InputError(
            f"max_learning_rate_trials={limit} is below the number of learning rates; set it to {rate_count} or more."
        )


def parse_command_config[Schema: BaseModel](
    schema: type[Schema], values: dict[str, Any], other_keys: Collection[str] = ()
) -> Schema:
    """Validate `values` against `schema`, for a command that has no algorithm.

    An unknown key gets a suggestion from the keys of `schema` and from `other_keys`.
    """
    try:
        return validate_config(schema, values)
    except UnknownKeyError as error:
        raise make_unknown_name_error("setting", error.key, [*iter_field_names(schema), *other_keys]) from None


def validate_config[Schema: BaseModel](schema: type[Schema], values: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        path, value = details["loc"], details["input"]
        key = ".".join(map(str, path[:1] + path[2:3] if path[0] == "peft" else path))  # without the union's tag
        if details["type"] == "extra_forbidden":
            while isinstance(value, dict) and value:  # `trainr.seed=1` arrives as trainr={"seed": 1}
                name, value = next(iter(value.items()))
                key += f".{name}"
            raise UnknownKeyError(key) from None
        if details["type"] == "missing":
            raise InputError(f"{key} is missing; set it.") from None
        raise make_invalid_value_error(key, value, details["msg"]) from None


def _list_built_in_rewards() -> list[str]:
    """Return the names of the built-in rewards. The other choices of the `reward` group combine these."""
    return [name for name in list_config_groups()["reward"] if name in read_built_in_config(f"reward/{name}.yaml")]


def _select_enabled_sources(sources: dict[str, Any]) -> dict[str, Any]:
    """Return the `sources` that are not null, each with only its enabled rewards."""
    enabled = {name: source for name, source in sources.items() if source is not None}
    for name, source in enabled.items():
        if isinstance(source, dict) and isinstance(source.get("reward"), dict):
            enabled[name] = source | {"reward": _select_enabled_rewards(source["reward"])}
    return enabled


def _select_enabled_rewards(sections: dict[str, Any]) -> dict[str, Any]:
    """Validate the reward `sections`, and return those that are not null."""
    built_in_rewards = _list_built_in_rewards()
    for name, section in sections.items():
        if section is not None and not isinstance(section, dict):
            raise InputError(f"reward.{name}={section} is not a setting; set reward.{name}.weight or .function.")
        if name not in built_in_rewards and not (section or {}).get("function"):
            hint = f"For one of your own, set reward.{name}.function=file.py:name."
            raise InputError(f"{make_unknown_name_error('reward', name, built_in_rewards)} {hint}")
    enabled = {name: section for name, section in sections.items() if section is not None}
    if not any(section.get("weight") != 0 for section in enabled.values()):
        raise InputError("No reward has a weight other than 0, so there is no learning signal; set reward.NAME.weight.")
    return enabled


def is_text_setting(key: str) -> bool:
    """Return whether the dotted `key` is a string, or a list of them, in any imported `StrictModel`."""
    schemas, types = [StrictModel], set[Any]()
    for schema in schemas:
        schemas += schema.__subclasses__()
        types.update(_find_leaf_types(schema, key.split(".")))
    return types - {NoneType, Any} == {str}


def _find_leaf_types(annotation: Any, path: list[str]) -> Iterator[Any]:
    """Yield the types that the field at `path` below `annotation` accepts, or that its elements do."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        for argument in arguments:
            yield from _find_leaf_types(argument, path)
    elif origin in (Annotated, list):
        yield from _find_leaf_types(arguments[0], path)
    elif not path:
        yield annotation
    elif origin is dict:
        yield from _find_leaf_types(arguments[1], path[1:])
    elif field := getattr(annotation, "model_fields", {}).get(path[0]):
        yield from _find_leaf_types(field.annotation, path[1:])


def iter_setting_names() -> Iterator[str]:
    """Yield every config group and training key, except for the fields of the trainer's config."""
    yield from list_config_groups()
    yield from (f"peft.{key}" for key in LoraAdapterConfig.model_fields)
    yield from (f"reward.{name}.weight" for name in _list_built_in_rewards())
    yield from iter_field_names(TrainConfig)
    yield "data.sources.NAME.weight"


def iter_field_names(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if not field.exclude:
            yield name
            yield from (f"{name}.{key}" for key in getattr(field.annotation, "model_fields", ()))
