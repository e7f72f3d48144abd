"""`TrainingJob`, and all the preparation and validation that can be done before the weights are loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import release_memory
from peft import LoraConfig
from transformers import PreTrainedConfig
from transformers.utils.logging import disable_progress_bar

from grpo_ext.checkpoint.branch import check_second_models
from grpo_ext.checkpoint.resume import ResumeState
from grpo_ext.checkpoint.store import RunStore
from grpo_ext.config.mixture import list_overridden_keys, split_sources
from grpo_ext.config.scaling_checks import check_machine, check_sharded_model
from grpo_ext.config.schema import LoraAdapterConfig, TrainConfig
from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import DatasetOrMixture, join_sources
from grpo_ext.evals.held_out import get_split_version
from grpo_ext.inference.initial_model import InitialModel
from grpo_ext.inference.pretrained_policy import find_stop_ids
from grpo_ext.launch.algorithm import find_trainer
from grpo_ext.launch.job_source import JobSource
from grpo_ext.launch.model_settings import resolve_initial_model, resolve_saved_adapter, resolve_thinking
from grpo_ext.launch.trainer_config import build_trainer_config
from grpo_ext.models.chat_template import ensure_chat_template
from grpo_ext.models.metadata import build_lora_config, build_nf4_config, get_context_length
from grpo_ext.processes import run_on_main_process
from grpo_ext.rewards.environment import environment_reward
from grpo_ext.rewards.sources import flatten_reward_functions
from grpo_ext.rollout.environment_loader import LoadedEnvironment, load_environment
from grpo_ext.rollout.episodes import EnvironmentRunner
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.trainers import StepTrainer
from grpo_ext.trainers.arguments import check_reward_names, get_reward_names
from grpo_ext.trainers.episode_arguments import add_environment_rewards, check_episode_settings
from grpo_ext.training.run_identity import build_input_identity, build_run_identity


@dataclass
class TrainingJob:
    settings: TrainConfig
    trainer_class: type[StepTrainer]
    args: StepConfig
    sources: list[JobSource]
    rewards: list[Callable]  # of all sources
    reward_names: list[str]  # of `rewards`, followed by those that the trainer adds for the environment
    environment: LoadedEnvironment | None
    datasets: dict[str, DatasetOrMixture]  # `train`, and `held out` if it is evaluated
    initial_model: InitialModel
    model_config: PreTrainedConfig
    tokenizer: Any
    peft_config: LoraConfig | None
    run_config: dict[str, Any]  # for config.yaml
    identity: dict[str, Any]  # the part of config.yaml that a run to be resumed must match
    resume_state: ResumeState  # from the local run directory; remote storage is not read
    notes: list[str]  # non-fatal messages for the user

    def make_trainer(self) -> StepTrainer:
        """Load the model and build the trainer."""
        release_memory()  # in a sweep, reference cycles still hold the previous job's trainer
        disable_progress_bar()  # transformers' bars for loading and saving weights would interleave with ours
        trainer = self.trainer_class(
            model=self.settings.model.name,
            reward_funcs=self.rewards,
            args=self.args,
            train_dataset=self.datasets["train"],
            eval_dataset=self.datasets.get("held out"),
            processing_class=self.tokenizer,
            peft_config=self.peft_config,
            quantization_config=build_nf4_config(self.args) if self.settings.peft.name == "qlora" else None,
            tools=self.environment and self.environment.tools,
            environment_factory=self.environment and self.environment.factory,
        )
        trainer.run_logger.settings = self.run_config | {"notes": self.notes}
        return trainer


def prepare_job(settings: TrainConfig) -> TrainingJob:
    args, trainer_class = build_trainer_config(settings), find_trainer(settings.algo)
    # A default directory is named after the time, on which the ranks may disagree.
    settings.output_dir = args.output_dir = run_on_main_process(lambda: settings.output_dir)
    check_machine(args)
    check_sharded_model(args, is_quantized=settings.peft.name == "qlora")
    notes: list[str] = []
    initial_model = resolve_initial_model(settings, args, notes)
    peft_config = resolve_saved_adapter(settings, initial_model)
    resolve_thinking(settings, args, initial_model, notes)
    sources = [JobSource(name, source_settings) for name, source_settings in split_sources(settings).items()]
    if environment := load_environment(settings.env):
        check_episode_settings(args)
    for source in sources:
        source.build_rewards(args, environment)
    rewards = _join_rewards(sources)
    arguments = {"reward_funcs": rewards}
    with add_environment_rewards(args, arguments, environment.pool if environment else None):
        reward_names = get_reward_names(arguments["reward_funcs"])
        resolved = build_run_identity(trainer_class.__name__, args, reward_names)
    check_reward_names(args, reward_names)
    trainer_class.accuracy_index(args, reward_names)  # raises its errors before the data is read
    run_config = _dump_settings(settings, sources) | {"learning_rate": args.learning_rate}
    run_config["working_dir"] = str(Path.cwd())  # `evaluate` resolves the run's relative paths against it
    identity = {key: run_config[key] for key in ("data", "prompt", "reward", "peft")}
    identity = redact_secrets(identity | {"model": {"name": settings.model.name}, "env": run_config.get("env")})
    identity["resolved"] = resolved

    def find_resume_state() -> ResumeState:
        resume_state = RunStore(args).find_resume_state(args.resume_from_checkpoint, identity)
        if resume_state.checkpoint is not None and resume_state.parent:
            check_second_models(resume_state.checkpoint, args.second_models)
        return resume_state

    run_on_main_process(find_resume_state)  # rejects a conflicting run directory before the data is read

    # A resumed or branched run keeps its split version, so that its data stays the same.
    split_version = run_on_main_process(lambda: get_split_version(RunStore(args).read_resumed_config()))
    run_config["split_version"] = split_version
    for source in sources:
        source.load_data(split_version)
    if digests := {source.name: source.split_digest for source in sources if source.split_digest}:
        run_config["held_out_splits" if settings.data.sources else "held_out_split"] = join_sources(digests)
    config, tokenizer = initial_model.config_and_tokenizer
    trainer_class.check_tokenizer(args, tokenizer)
    notes += [f"{key} has no effect, because every source sets its own." for key in list_overridden_keys(settings)]
    if not args.learns_from_rewards and "none" not in settings.reward:
        notes.append(f"algo={settings.algo.name} does not learn from rewards, which are only logged.")
    if ensure_chat_template(tokenizer):
        notes.append(f"{settings.model.name} has no chat template, so prompts are plain `User:` and `Assistant:` text.")
    for source in sources:
        source.check_prompts(tokenizer, args, get_context_length(config))
        if unused_rewards := settings.reward.keys() - source.settings.reward.keys() - {"accuracy"}:
            source.notes.append(f"Its own rewards replace the job's, so {min(unused_rewards)} does not apply.")
        notes += map(source.add_name, source.notes)
    if environment:
        _check_episode_template(environment, initial_model, config, tokenizer, args)
    datasets: dict[str, DatasetOrMixture] = {
        split: join_sources({source.name: source.datasets[split] for source in sources})
        for split in sources[0].datasets
    }
    if peft_config is None and isinstance(settings.peft, LoraAdapterConfig):
        peft_config = build_lora_config(settings.peft, config, args)
    identity["resolved"] |= build_input_identity(settings.model.name, datasets["train"], datasets.get("held out"))
    return TrainingJob(
        settings=settings,
        trainer_class=trainer_class,
        args=args,
        sources=sources,
        rewards=rewards,
        reward_names=reward_names,
        environment=environment,
        datasets=datasets,
        initial_model=initial_model,
        model_config=config,
        tokenizer=tokenizer,
        peft_config=peft_config,
        run_config=run_config,
        identity=identity,
        resume_state=run_on_main_process(find_resume_state),
        notes=notes,
    )


def _join_rewards(sources: list[JobSource]) -> list[Callable]:
    """Return the functions of `sources`, in the order of `list_reward_weights`."""
    own = {source.name: [each for each in source.rewards if each is not environment_reward] for source in sources}
    shared = [environment_reward] if sources[0].settings.get_environment_reward() else []
    return [*flatten_reward_functions(join_sources(own)), *shared]


def _check_episode_template(
    environment: LoadedEnvironment, model: InitialModel, config: PreTrainedConfig, tokenizer: Any, args: StepConfig
) -> None:
    """Raise `InputError` if the chat template cannot render the episodes. The trainer logs the runner's notes."""
    stop_ids = find_stop_ids(model.base_name, model.revision, config, tokenizer)
    EnvironmentRunner(environment.pool, tokenizer, stop_ids, None, args)


def _dump_settings(settings: TrainConfig, sources: list[JobSource]) -> dict[str, Any]:
    """Return `settings` for config.yaml, where each source of a mixture has all of its effective settings."""
    values = settings.model_dump(exclude={"for_algo", "env", "schedule"})
    if settings.env.has_code:
        values["env"] = settings.env.dump_code()
    if not settings.data.sources:
        return values | sources[0].dump_settings()
    for source in sources:
        sections = source.dump_settings()
        values["data"]["sources"][source.name] |= sections.pop("data") | sections
    return values
