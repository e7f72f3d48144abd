"""The trainer's constructor, which prepares the models and connects the components. base.py has the step."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import trl
from torch import nn
from transformers import PrinterCallback, ProgressCallback
from trl.data_utils import is_conversational
from trl.trainer.utils import get_config_model_id

from grpo_ext.checkpoint.base_weights import BaseWeights
from grpo_ext.checkpoint.callback import CheckpointCallback
from grpo_ext.checkpoint.manager import CheckpointManager
from grpo_ext.config.defaults import DEFAULT_COMPLETION_LENGTH, WEIGHT_SHARDING_MODES
from grpo_ext.config.fields import get_sampling_field_names
from grpo_ext.config.step_config import StepConfig
from grpo_ext.config.trl_defaults import describe_different_defaults
from grpo_ext.data.mixture import DatasetOrMixture, count_rows, get_sources
from grpo_ext.distributed import get_engine_class
from grpo_ext.inference.initial_model import InitialModel, resolve_run_weights
from grpo_ext.kernels.architecture import supports_compilation
from grpo_ext.kernels.attention import supports_packing
from grpo_ext.models import preparation
from grpo_ext.models.chat_template import find_next_turn_token
from grpo_ext.models.composite import freeze_towers, remove_towers
from grpo_ext.models.loading import load_model
from grpo_ext.models.prompt_tokenizer import PromptTokenizer
from grpo_ext.models.thinking import asks_for_thinking
from grpo_ext.patches import configure_cpu_allocator
from grpo_ext.processes import run_on_main_process
from grpo_ext.rewards.arguments import EPISODE_ARGUMENTS
from grpo_ext.rewards.limits import CallLimits
from grpo_ext.rewards.manager import RewardManager, RewardModelScorer
from grpo_ext.rewards.placeholder import no_reward
from grpo_ext.rewards.sources import flatten_reward_functions, remove_source_suffix
from grpo_ext.rollout import Sampler, Sampling, factory
from grpo_ext.rollout.episodes import EnvironmentRunner, EpisodeRunner
from grpo_ext.rollout.rollout_function import RolloutFunctionRunner
from grpo_ext.rollout.stop_strings import make_stop_string_matcher
from grpo_ext.rollout.worker import RolloutWorker
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.serving.push import check_hub_repo
from grpo_ext.signals import SignalHandler
from grpo_ext.trainers.arguments import AnyName, check_arguments, find_accuracy_index, get_reward_names
from grpo_ext.trainers.episode_arguments import add_environment_rewards, take_environment_pool
from grpo_ext.trainers.thinking import apply_thinking_defaults
from grpo_ext.trainers.trl_adapter import TRLAdapter
from grpo_ext.training.health import get_fixed_settings
from grpo_ext.training.held_out_filter import HeldOutFilter
from grpo_ext.training.memory_manager import MemoryManager
from grpo_ext.training.micro_batch_runner import MicroBatchRunner
from grpo_ext.training.model_set import ModelSet
from grpo_ext.training.run_identity import build_adapter_identity, build_input_identity, build_run_identity
from grpo_ext.training.run_logger import RunLoggerCallback
from grpo_ext.training.second_model import SecondModelUpdater
from grpo_ext.validation import InputError

logger = logging.getLogger(__name__)


def _log_notes(args: StepConfig, notes: list[str]) -> None:
    for note in notes if args.process_index == 0 else ():
        logger.info("note: %s", note)


def _log_config_notes(args: StepConfig) -> None:
    """Log how `args` converted TRL's options and, for a Python program, which defaults differ from TRL's."""
    defaults_note = None if args.is_from_command_line else describe_different_defaults(args)
    _log_notes(args, list(filter(None, [*args.notes, defaults_note])))


class TrainerAssembly(TRLAdapter):
    config_class: ClassVar[type[StepConfig]] = StepConfig

    @classmethod
    def accuracy_index(cls, args: Any, names: list[str]) -> int | None:
        """Return the index in `names` of the reward function that scores correctness. No model is loaded yet."""
        return find_accuracy_index(args, names)

    @classmethod
    def check_tokenizer(cls, args: Any, tokenizer: Any) -> None:
        """Raise `InputError` if the algorithm cannot use the policy's `tokenizer`. No model is loaded yet."""

    @classmethod
    def count_frozen_bytes(cls, args: Any) -> float:
        """Return the size of any frozen model that `set_up` loads, for the memory estimate."""
        return 0

    def set_up(self) -> None:
        """Add the algorithm's other trained models, each as a `SecondModel`."""

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        args = self.config_class() if args is None else args
        if not isinstance(args, self.config_class):
            expected, actual = (f"{cls.__module__}.{cls.__name__}" for cls in (self.config_class, type(args)))
            raise InputError(f"{type(self).__name__} takes {expected}, not {actual}.")
        reward_funcs = flatten_reward_functions(reward_funcs)
        if not reward_funcs and not args.learns_from_rewards:
            reward_funcs = no_reward
        arguments = inspect.signature(trl.GRPOTrainer).bind(model, reward_funcs, args, *others, **named).arguments
        self.environment_pool = pool = take_environment_pool(args, arguments)
        self._rollout_function = arguments.pop("rollout_func", None)
        if self._rollout_function and args.stop_strings:
            raise InputError("stop_strings has no effect on a rollout_func, which samples by itself; unset it.")
        self.extra_reward_arguments = AnyName() if self._rollout_function else EPISODE_ARGUMENTS if pool else ()
        with add_environment_rewards(args, arguments, pool):
            check_arguments(args, arguments, self.extra_reward_arguments)
            accuracy_index = self.accuracy_index(args, get_reward_names(arguments["reward_funcs"]))
            self._all_reward_weights = args.reward_weights
            _log_config_notes(args)
            is_chat = self._load_models(arguments)
        self.fixed_settings = get_fixed_settings(args)
        self.counters, self.signal_handler = RunCounters(), SignalHandler()
        self.step_metrics = {}  # of the current step; an algorithm may add its own
        self.second_models: list[SecondModelUpdater] = []
        self._prepare_policy()
        self._set_up_sampling(is_chat)
        self._set_up_rewards(accuracy_index)
        self._set_up_logging()
        self.set_up()
        self.models = ModelSet(self.model, self.ref_model, self.second_models)
        self._set_up_checkpoints()
        self._set_up_step()

    def _load_models(self, arguments: dict[str, Any]) -> bool:
        """Run TRL's constructor with `arguments`, and return whether the prompts are conversations."""
        args = arguments["args"]
        if args.push_to_hub:
            run_on_main_process(lambda: check_hub_repo(args))
        train_dataset = arguments["train_dataset"]
        arguments["train_dataset"] = next(iter(get_sources(train_dataset).values()))  # TRL takes no mixture
        is_chat = is_conversational({"prompt": arguments["train_dataset"][0]["prompt"]})
        model_loader = self._resolve_initial_model(arguments)
        model, processing_class = arguments["model"], arguments.get("processing_class")
        config = self._initial_model.load_config() if self._initial_model else model.config
        arguments["processing_class"] = preparation.prepare_processing_class(
            model, config, processing_class, args, is_chat
        )
        self.check_tokenizer(args, arguments["processing_class"])
        preparation.check_lm_head(config, args.cast_lm_head_to_fp32)
        if is_chat and not args.is_from_command_line:
            self._apply_thinking_defaults(arguments, config)
        if args.use_cpu:
            configure_cpu_allocator()
        if is_model_given := isinstance(model, nn.Module):
            preparation.release_from_accelerate(model)
            if arguments.get("peft_config") is None:
                preparation.upcast_trainable_weights(model)  # before TRL loads a reference model of the same dtype

        super().__init__(model_loader=model_loader, **arguments)
        self.train_dataset: DatasetOrMixture = train_dataset
        if self.ref_model is not None and is_model_given:
            self.ref_model.load_state_dict(model.state_dict())  # TRL reloaded it from disk, which may be out of date
        return is_chat

    def _resolve_initial_model(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        """Adjust `arguments` if `model` names a run or an adapter, and return the function that loads it."""
        args, self._initial_model = arguments["args"], None
        if not isinstance(arguments["model"], str):
            return load_model
        arguments["model"] = resolve_run_weights(arguments["model"])
        self._initial_model = initial_model = InitialModel(arguments["model"], args)
        is_quantized = bool(
            arguments.get("quantization_config") or (args.model_init_kwargs or {}).get("quantization_config")
        )
        peft_config = initial_model.resolve_peft_config(arguments.get("peft_config"), is_quantized)
        if initial_model.adapter:
            arguments["peft_config"] = None  # the loader returns the model with its adapter
            if arguments.get("processing_class") is None:
                arguments["processing_class"] = initial_model.adapter.tokenizer
            _log_notes(args, [initial_model.describe_adapter_use(peft_config)])
        return initial_model.make_loader(peft_config, is_sharded=args.distributed in WEIGHT_SHARDING_MODES)

    def _apply_thinking_defaults(self, arguments: dict[str, Any], config: Any) -> None:
        args, reward_names = arguments["args"], get_reward_names(arguments["reward_funcs"])
        needs_thinking = asks_for_thinking(arguments["train_dataset"][0]["prompt"], reward_names)
        is_default_length = (
            "max_completion_length" not in args.explicit_names
            and args.max_completion_length == DEFAULT_COMPLETION_LENGTH
        )
        notes = apply_thinking_defaults(args, arguments["processing_class"], config, is_default_length, needs_thinking)
        _log_notes(args, notes)

    def _prepare_policy(self) -> None:
        args, model = self.args, preparation.unwrap_model(self.model)
        freeze_towers(model)
        if self.ref_model is not None and not args.sync_ref_model:  # TRL's sync pairs all parameters of the two
            remove_towers(self.ref_model)
        preparation.upcast_trainable_weights(self.model)  # the adapters, which TRL has only now created
        if args.disable_dropout:
            preparation.disable_dropout(self.model)
        preparation.disable_cpu_weight_repacking(self.model)
        self.packed = args.share_prompts and supports_packing(model.config)  # whether completions share their prompt
        self.needs_self_test = self.packed and not args.use_cpu
        self.checks_sampler_gap = self.needs_self_test and not args.use_vllm and not self._rollout_function
        if self.packed and args.ddp_find_unused_parameters is None:
            self.accelerator.ddp_handler.find_unused_parameters = False  # packed models use all their parameters
        self._can_compile_layers = self.packed and supports_compilation(model.config)
        if args.compile_layers and not self._can_compile_layers:
            raise InputError(f"compile_layers=true is not supported for {model.config.model_type} models; unset it.")
        if args.checkpointing is None and not self.packed and model.supports_gradient_checkpointing:
            self.enable_checkpointing()

    def _set_up_sampling(self, is_chat: bool) -> None:
        args = self.args
        next_turn_token_id = find_next_turn_token(self.processing_class) if is_chat else None
        if next_turn_token_id is not None:
            self.eos_token_ids: list[int] = list(dict.fromkeys([*self.eos_token_ids, next_turn_token_id]))
            self.model.generation_config.eos_token_id = self.eos_token_ids  # so that the saved model stops there too
        self.prompt_tokenizer = PromptTokenizer(self.processing_class, self.model.config, args, next_turn_token_id)
        self.sampling = Sampling(
            num_generations=args.num_generations,
            max_tokens=args.max_completion_length,
            stop_ids=self.eos_token_ids,
            stop_matcher=make_stop_string_matcher(args.stop_strings, self.processing_class),
            **{name: getattr(args, name) for name in get_sampling_field_names()},
        )

    def _set_up_rewards(self, accuracy_index: int | None) -> None:
        limits = CallLimits(self.args.reward_timeout, self.args.reward_retries, self.signal_handler.is_pending)
        self.reward_manager = RewardManager([], self.reward_func_names, accuracy_index=accuracy_index, limits=limits)
        self.has_rewards = set(map(remove_source_suffix, self.reward_func_names)) != {no_reward.__name__}
        self.refresh_reward_manager()

    def refresh_reward_manager(self) -> None:
        """Give the manager the current `reward_funcs` and `reward_weights`, which in TRL a callback may replace."""
        options = self.args.chat_template_kwargs or {}
        self.reward_manager.weights = self.reward_weights
        self.reward_manager.functions = [
            RewardModelScorer(reward, tokenizer, options, self.args.device) if isinstance(reward, nn.Module) else reward
            for reward, tokenizer in zip(self.reward_funcs, self.reward_processing_classes, strict=True)
        ]

    def _set_up_logging(self) -> None:
        # A default directory is named after the time, on which the ranks may disagree.
        self.args.output_dir = run_on_main_process(lambda: str(self.args.output_dir))
        self.held_out_filter = HeldOutFilter(
            preparation.unwrap_model(self.model),
            compares_rows=bool(self.environment_pool and self.environment_pool.factories),
        )
        self.eval_dataset: DatasetOrMixture | None = self.held_out_filter.filter_dataset(
            self.eval_dataset, self.train_dataset
        )
        self.run_logger = RunLoggerCallback(
            RunDirectory(self.args.output_dir),
            self.model.config,
            self.reward_manager.correctness_indices,
            self.held_out_filter,
            self.counters,
        )
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.callback_handler.callbacks.insert(1, self.run_logger)  # after the Trainer's flow, before the user's

    def _set_up_checkpoints(self) -> None:
        args, base_weights, initial_model = self.args, None, self._initial_model
        if self.is_world_process_zero():
            base_weights = BaseWeights(
                self.model,
                self.processing_class,
                args,
                is_preloaded=initial_model is None,
                revision=initial_model.revision if initial_model else (args.model_init_kwargs or {}).get("revision"),
                adapter_identity=initial_model.identify_adapter() if initial_model else None,
            )
        self.checkpoint_manager = CheckpointManager(
            self.models, args, self.counters, self.get_serializers(), base_weights
        )
        self.checkpoint_callback = CheckpointCallback(
            self.checkpoint_manager,
            self.models,
            args,
            self.counters,
            self.run_logger,
            self.signal_handler,
            load_random_state=self.load_random_state,
            on_checkpoint=self.create_model_card,
        )
        self.callback_handler.callbacks.insert(2, self.checkpoint_callback)  # after the logger

    def _set_up_step(self) -> None:
        args, is_quantized = self.args, getattr(preparation.unwrap_model(self.model), "is_quantized", False)
        compiles_layers = self._can_compile_layers and args.should_compile_layers(
            count_rows(self.train_dataset), is_quantized
        )
        sampler = self._build_sampler(compiles_layers)
        self.rollout_worker = RolloutWorker(
            sampler,
            self.sampling,
            self.prompt_tokenizer,
            self.reward_manager,
            args,
            self.counters,
            self.signal_handler,
            self._build_episode_runner(),
        )
        memory_manager = MemoryManager(self.model, args, compiles_layers, sampler)
        self.micro_batch_runner = MicroBatchRunner(self.model, args, self.accelerator, memory_manager, compiles_layers)

    def _build_episode_runner(self) -> EpisodeRunner | None:
        args = self.args
        if generate := self._rollout_function:
            if not args.use_vllm:  # as in TRL, which then ignores the function's log-probs
                args.vllm_importance_sampling_correction = False
            return RolloutFunctionRunner(lambda prompts: generate(prompts, self), self.prompt_tokenizer)
        if self.environment_pool is None:
            return None
        runner = EnvironmentRunner(
            self.environment_pool,
            self.processing_class,
            self.eos_token_ids,
            getattr(self.model.config.get_text_config(), "max_position_embeddings", None),
            args,
            self.signal_handler.interrupt_if_pending,
        )
        _log_notes(args, runner.notes)
        return runner

    def list_scorers(self) -> list[Any]:
        """Return the code that a run's scores depend on: its reward functions, and then whatever runs its episodes."""
        pool = self.environment_pool
        episode_code = [*pool.tools, *pool.factories.values()] if pool else []
        return [*self.reward_funcs, *episode_code, *filter(None, [self._rollout_function])]

    def _build_sampler(self, compiles_layers: bool) -> Sampler:
        args, policy, dtype = self.args, self.model, preparation.get_compute_dtype(self.accelerator)
        if not args.use_vllm:
            return factory.build_local_sampler(policy, args, dtype, compiles_layers)
        if args.vllm_mode == "server":
            return factory.build_server_sampler(policy, args, self.sampling, self.start_vllm)
        datasets = [*get_sources(self.train_dataset).values(), *get_sources(self.eval_dataset or {}).values()]
        context_length = args.vllm_max_model_length or factory.estimate_context_length(
            policy,
            args,
            self.prompt_tokenizer,
            datasets,
            args.max_environment_tokens if self.extra_reward_arguments else 0,
        )
        return factory.build_colocated_sampler(policy, args, dtype, context_length, self.start_vllm)

    def prepare_models(self, checkpoint: Path | None) -> None:
        """Build the engines and restore `checkpoint`. The policy is sharded last, because the others copy it."""
        args, models, manager = self.args, self.models, self.checkpoint_manager
        engine_class, models.reference = get_engine_class(args.distributed), self.ref_model
        if self.checkpoint_callback.saving_enabled and models.policy_engine is None:
            manager.record_base_weights(checkpoint)
        manager.load_counters(checkpoint)
        for second_model in self.second_models:
            state = None if checkpoint is None else manager.read_second_model_state(checkpoint, second_model.name)
            second_model.prepare(self.micro_batch_runner, self.create_second_optimizer, state)
            del state  # it is as large as the model and its optimizer
        if self.ref_model is not None:
            if checkpoint is not None:
                manager.load_reference(checkpoint)
            engine_class.prepare_frozen_model(self.ref_model, self.accelerator, args)
        if models.policy_engine is None:
            models.policy_engine = engine_class(
                self.model,
                self.create_optimizer,
                args.max_grad_norm,
                self.accelerator,
                args,
                emit_event=self.emit_event,
            )
            if checkpoint is None:
                models.policy_engine.allocate_optimizer_state()
        else:  # a program may have replaced `self.optimizer` since the previous call to `train`
            models.policy_engine.optimizer = self.create_optimizer()
        for model in models.list_models():
            preparation.remove_autocast_wrapper(model)
        self.model.zero_grad()

    def build_identity(self) -> dict[str, Any]:
        """Return the keys of config.yaml's `resolved` section that a resumed run must match."""
        eval_dataset = self.held_out_filter.get_unfiltered(self.eval_dataset)
        identity = build_input_identity(get_config_model_id(self.model.config), self.train_dataset, eval_dataset)
        identity["adapter"] = build_adapter_identity(self.model)
        identity["environment"] = self.environment_pool and self.environment_pool.describe()
        identity |= build_run_identity(type(self).__name__, self.args, self.reward_func_names)
        identity["args"]["reward_weights"] = self._all_reward_weights
        return identity
