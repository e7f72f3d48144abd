"""Every private name of TRL's trainer and of transformers' Trainer that grpo_ext calls or overrides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import trl
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, is_peft_model
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.trainer_callback import CallbackHandler, ExportableState, TrainerControl, TrainerState

from grpo_ext.checkpoint.callback import CheckpointCallback
from grpo_ext.checkpoint.manager import CheckpointManager, Serializers
from grpo_ext.config.defaults import WEIGHT_SHARDING_MODES
from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.deferred import copy_weights
from grpo_ext.models.deferred_loading import load_deferred_model
from grpo_ext.models.loading import add_adapter, load_model
from grpo_ext.patches import add_vllm_engine_arguments, replace_trl_model_loader, restrict_hub_kernels
from grpo_ext.runs.counters import RunCounters
from grpo_ext.training.model_set import ModelSet


class _StepCallbackHandler(CallbackHandler):
    """Disables the optimizer step that the Trainer makes after `training_step`, and hides its events from callbacks.

    accelerate's optimizer wrapper skips `step` while `sync_gradients` is False. `emit_event` reports the real steps.
    """

    accelerator: Accelerator

    def on_pre_optimizer_step(self, args: StepConfig, state: TrainerState, control: TrainerControl) -> TrainerControl:
        self.accelerator.sync_gradients = False
        return control

    def on_optimizer_step(self, args: StepConfig, state: TrainerState, control: TrainerControl) -> TrainerControl:
        self.accelerator.sync_gradients = True
        return control


class TRLAdapter(trl.GRPOTrainer, ABC):
    """Keeps the Trainer's loop, logging and schedule, and leaves saving and optimizer steps to our components."""

    # The subclass builds these.
    models: ModelSet
    counters: RunCounters
    checkpoint_manager: CheckpointManager
    checkpoint_callback: CheckpointCallback
    step_metrics: dict[str, float]

    def __init__(self, model: Any, args: StepConfig, model_loader: Callable[..., Any], **arguments: Any) -> None:
        # TRL would size vLLM's engine for a batch of one, and load a model that is to be sharded onto a single GPU.
        # For `log_completions` it would write to the run directory, which `train` has yet to check.
        use_vllm, init_kwargs, log_completions = args.use_vllm, args.model_init_kwargs, args.log_completions
        args.use_vllm = args.log_completions = False
        if args.distributed != "none" and isinstance(model, str):
            args.model_init_kwargs = {"device_map": None} | (init_kwargs or {})
        beta, args.beta = args.beta, args.max_beta  # TRL creates a reference model only if this is not 0
        uses_hub_kernels = bool((init_kwargs or {}).get("use_kernels") or getattr(model, "use_kernels", False))
        try:
            with restrict_hub_kernels(uses_hub_kernels), replace_trl_model_loader(model_loader, add_adapter):
                super().__init__(model=model, args=args, **arguments)
        finally:
            args.beta = self.beta = beta
            args.use_vllm, args.model_init_kwargs, args.log_completions = use_vllm, init_kwargs, log_completions
        if args.fp16:  # each `ModelEngine` has its own loss scaler, and accelerate enables no fp16 autocast on a CPU
            self.accelerator.scaler, self.accelerator.native_amp = None, True
        self.callback_handler: CallbackHandler = _StepCallbackHandler(
            self.callback_handler.callbacks, self.model, self.processing_class, self.optimizer, self.lr_scheduler
        )
        self.callback_handler.accelerator = self.accelerator

    @abstractmethod
    def prepare_models(self, checkpoint: Path | None) -> None:
        """Build the engines. The policy's weights, from `checkpoint` if it is given, are loaded and not yet sharded."""

    @abstractmethod
    def is_out_of_data(self) -> bool:
        """Return whether the run must end before `max_steps`, because it has no tokens or no prompts left."""

    def _send_telemetry(self) -> None:
        """Do nothing. TRL would report each new trainer to the Hub."""

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. The Trainer would create a public repository, whereas `push_to_hub` creates a private one."""

    # The loop

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        # A pass uses each weight once, so autocast's cache would only hold a second copy of the model.
        arguments["kwargs_handlers"].append(AutocastKwargs(cache_enabled=False))
        # With device placement, TRL moves the full reference model to the device.
        return arguments | {"device_placement": self.args.distributed == "none" and not self.args.offload}

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        """Wrap the models ourselves, so that every distributed mode looks like DDP to the Trainer."""
        self.prepare_models(None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
        self.model_wrapped = self.models.get_policy_engine().module
        if self.args.distributed != "none":
            self.model._is_accelerate_prepared = True
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Skip the epoch at the run's limit. Resumed from its last step, the Trainer would take one more step."""
        if self.state.global_step >= self.state.max_steps or self.is_out_of_data():
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def queue_for_log(self, metrics: dict[str, float]) -> None:
        """Pass `metrics` to TRL's `log`, which averages them over `logging_steps`."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def queue_completions(self, table: dict[str, Any]) -> None:
        """Pass `table` to TRL's next `log`, which prints it and writes it to completions/."""
        self._logs.update(table)
        self.log_completions = True
        if self.is_world_process_zero():
            Path(self.args.output_dir, "completions").mkdir(exist_ok=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.log_completions = False  # otherwise an evaluation would print the step's completions again

    # Optimizers

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Do nothing. `ModelEngine.optimizer_step` has already clipped and applied the gradients."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        """Return the mean gradient norm of the step's updates, for the Trainer's log."""
        return self.step_metrics.get("grad_norm", 0.0)

    def emit_event(self, name: str) -> None:
        """Call the method `name`, such as `on_optimizer_step`, of every callback."""
        self.control: TrainerControl = self.callback_handler.call_event(name, self.args, self.state, self.control)

    def create_second_optimizer(self, model: nn.Module, learning_rate: float) -> Optimizer:
        """Return an optimizer of type `optim` for `model`. The Trainer builds one only for its own model and args."""
        factory = copy(self)
        factory.model, factory.args = model, copy(self.args)
        factory.optimizer = factory.optimizer_cls_and_kwargs = None
        factory.args.learning_rate, factory.args.weight_decay = learning_rate, 0.0
        return factory.create_optimizer()

    def enable_checkpointing(self) -> None:
        """Enable the policy's activation checkpointing as `train` does. transformers renamed it in 5.23."""
        name = (
            "activation_checkpointing" if hasattr(self.args, "activation_checkpointing") else "gradient_checkpointing"
        )
        options = dict(getattr(self.args, f"{name}_kwargs") or {})
        layer_options = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        getattr(self.model, f"{name}_enable")(options or None, **layer_options)

    # vLLM

    def start_vllm(self, size_arguments: dict[str, Any], engine_arguments: dict[str, Any]) -> Any:
        """Return TRL's `VLLMGeneration` with `size_arguments`. `engine_arguments` are passed on to `vllm.LLM`."""
        from trl.generation import vllm_generation  # it imports bitsandbytes, which `StepConfig` must import first

        args = self.args
        names = ["mode", "model_impl", "enable_sleep_mode", "tensor_parallel_size", "group_port"]
        names += [f"server_{name}" for name in ("base_url", "host", "port", "timeout")]
        with add_vllm_engine_arguments(engine_arguments):
            generation = vllm_generation.VLLMGeneration(
                self.model,
                self.accelerator,
                self.processing_class,
                lora_sync_output_dir=args.output_dir,
                trust_remote_code=args.trust_remote_code,
                **{name: getattr(args, f"vllm_{name}") for name in names} | size_arguments,
            )
        # TRL asks accelerate how the weights are sharded, but our engines shard them without accelerate.
        generation._dist.zero_stage = 3 if args.distributed == "zero3" else 0
        generation._dist.fsdp_version = 2 if args.distributed == "fsdp" else None
        self.vllm_generation = generation  # for a `rollout_func`
        return generation

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.checkpoint_callback.save_checkpoint()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.checkpoint_manager.save_model(Path(output_dir or self.args.output_dir))

    def get_serializers(self) -> Serializers:
        def save_pretrained(directory: Path, state_dict: dict[str, Tensor] | None) -> None:
            self._save(str(directory), state_dict=state_dict)

        def save_random_state(directory: Path) -> None:
            if not directory.is_dir():  # the Trainer would create it
                index = self.args.process_index
                raise FileNotFoundError(
                    f"{directory} does not exist for process {index}; set output_dir to a directory on a file "
                    "system that all machines share"
                )
            self._save_rng_state(str(directory))

        def save_trainer_state(path: Path, extra_states: dict[str, Any]) -> None:
            callbacks = [*self.callback_handler.callbacks, self.control]
            exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
            self.state.stateful_callbacks |= (
                TrainerState(stateful_callbacks=exportable).stateful_callbacks | extra_states
            )
            self.state.save_to_json(str(path))

        return Serializers(save_pretrained, save_random_state, save_trainer_state)

    # Loading

    def load_random_state(self, checkpoint: Path) -> None:
        super()._load_rng_state(str(checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Do nothing. The RNG state is restored in `on_train_begin`, before any pending evaluation."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.checkpoint_manager.load_optimizer(Path(checkpoint), self.lr_scheduler)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Load through `load_model`. The Trainer omits weights that are saved under other names, as Mixtral's are."""
        if is_peft_model(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        load_saved_model = load_deferred_model if self.args.distributed in WEIGHT_SHARDING_MODES else load_model
        with restrict_hub_kernels(allowed=False):
            saved_model = load_saved_model(
                resume_from_checkpoint,
                type(self.model),
                config=deepcopy(self.model.config),
                device_map=None,
                trust_remote_code=self.args.trust_remote_code,
            )
        copy_weights(self.model, saved_model.state_dict(keep_vars=True))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
