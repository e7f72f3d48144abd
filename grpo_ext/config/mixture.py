"""The settings of each source of a mixture, which are those of the job with the source's own on top."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpo_ext.config.groups import list_config_groups, read_built_in_config
from grpo_ext.config.schema import ENVIRONMENT_REWARD, DataConfig, PromptConfig, SourceConfig, TaskConfig
from grpo_ext.validation import InputError, check_source_name, make_unknown_name_error

MIXTURE_PRESET = "mixture"
_SOURCE_ONLY_KEYS = ("path", "subset", "task", "task_args")


def split_sources(settings: TaskConfig) -> dict[str, TaskConfig]:
    """Return the settings of each source of a mixture by name, or `settings` under the empty name."""
    data = settings.data
    if not data.sources:
        if data.name == MIXTURE_PRESET:
            raise InputError("data=mixture has no sources; add each with data.sources.NAME.path=FILE.")
        return {"": settings}
    if data.name != MIXTURE_PRESET:
        raise InputError(
            f"data.sources has no effect with data={data.name}; set data=mixture, or list presets as 'data=[a,b]'."
        )
    for key in _SOURCE_ONLY_KEYS:
        if getattr(data, key) is not None:
            raise InputError(f"data.{key} does not apply to a mixture; set data.sources.NAME.{key}.")
    rewards = {name: reward.model_dump(exclude_unset=True) for name, reward in settings.reward.items()}
    if all(source.reward for source in data.sources.values()) and rewards != read_built_in_config(
        "reward/accuracy.yaml"
    ):
        raise InputError("reward has no effect, because every source has its own; set data.sources.NAME.reward.")
    sources = {name: _build_source_settings(settings, name, source) for name, source in data.sources.items()}
    _share_environment_reward(list(sources.values()))
    return sources


def list_overridden_keys(settings: TaskConfig) -> list[str]:
    """Return the job's `data` and `prompt` keys that differ from their defaults, but that every source sets itself."""
    if not settings.data.sources:
        return []
    sources = settings.data.sources.values()
    default_prompt = PromptConfig(**read_built_in_config("prompt/boxed.yaml"))
    data_keys = [
        f"data.{key}"
        for key in settings.data.model_dump(exclude={"name", "path"}, exclude_defaults=True)
        if all(key in source.model_fields_set for source in sources)
    ]
    prompt_keys = [
        f"prompt.{key}"
        for key, value in settings.prompt
        if value != getattr(default_prompt, key)
        and all(source.prompt and key in source.prompt.model_fields_set for source in sources)
    ]
    return data_keys + prompt_keys


def list_reward_weights(settings: TaskConfig) -> list[float]:
    """Return the weights of each source's own rewards, and then that of the environment's, if `settings` lists it."""
    sources = list(split_sources(settings).values())
    own = [
        reward
        for source in sources
        for reward in source.reward.values()
        if reward is not source.get_environment_reward()
    ]
    return [reward.weight for reward in (*own, sources[0].get_environment_reward()) if reward]


def _share_environment_reward(sources: list[TaskConfig]) -> None:
    """If one of `sources` lists the environment's reward, list it in all, since a trainer has one for every source."""
    rewards = [source.get_environment_reward() for source in sources]
    if len(weights := {reward.weight if reward else 1.0 for reward in rewards}) > 1:
        raise InputError(
            f"The sources weight the environment's reward differently, with {sorted(weights)}. It has one weight, by "
            "default 1, so set reward.environment.weight to the same value in each source that has its own rewards."
        )
    if shared := next(filter(None, rewards), None):
        for source in sources:
            source.reward = source.reward | {ENVIRONMENT_REWARD: source.reward.get(ENVIRONMENT_REWARD, shared)}


def _build_source_settings(settings: TaskConfig, name: str, source: SourceConfig) -> TaskConfig:
    check_source_name(name)
    for key in source.model_fields_set & {"sources", "validation"}:
        raise InputError(f"data.sources.{name}.{key} applies to the whole mixture; set data.{key}.")
    data_name = source.name or ("reasoning_gym" if source.task else name)
    if source.path is None and data_name not in list_config_groups()["data"]:
        other_names = [other for other in settings.data.sources or () if other != name]
        suggestion = f" {make_unknown_name_error('source', name, other_names)}" if other_names else ""
        raise InputError(f"data.sources.{name}.path is not set.{suggestion}")
    own_data = source.model_dump(exclude_unset=True, include=set(DataConfig.model_fields)) | {"name": data_name}
    own_prompt = source.prompt.model_dump(exclude_unset=True) if source.prompt else {}
    return TaskConfig(
        model=settings.model,
        data=DataConfig.model_validate(settings.data.model_dump(exclude={"sources"}) | own_data),
        prompt=PromptConfig(**settings.prompt.model_dump() | own_prompt),
        reward=source.reward or settings.reward,
        env=settings.env,
        max_completion_length=settings.max_completion_length,
        eval_every=settings.eval_every,
    )


@contextmanager
def name_source_in_errors(name: str) -> Iterator[None]:
    """Prefix an `InputError` with the source `name`, since its remedy names the keys of a job that has one source."""
    try:
        yield
    except InputError as error:
        if not name:
            raise
        raise InputError(f"In the source {name}, whose keys start with data.sources.{name}: {error}") from error
