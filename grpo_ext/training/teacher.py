"""The frozen teacher of distillation: the checks before it loads, and its log-probs of the student's tokens."""

from copy import copy
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedConfig
from trl.trainer.utils import add_fused_lm_head

from grpo_ext.config.defaults import WEIGHT_SHARDING_MODES
from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import ModelEngine
from grpo_ext.models.composite import remove_towers
from grpo_ext.models.deferred_loading import load_deferred_model
from grpo_ext.models.identity import identify_base_model
from grpo_ext.models.loading import load_model
from grpo_ext.models.metadata import build_meta_model, load_config_and_tokenizer
from grpo_ext.models.preparation import use_reference_model
from grpo_ext.models.tokenization import get_tokenizer
from grpo_ext.patches import restrict_hub_kernels
from grpo_ext.processes import run_on_main_process
from grpo_ext.rollout.groups import Rollout
from grpo_ext.training.micro_batch_plan import MiniBatches
from grpo_ext.training.micro_batch_runner import MicroBatchRunner
from grpo_ext.validation import InputError


def check_teacher(name: str | None, student_tokenizer: Any, args: StepConfig) -> None:
    """Raise `InputError` unless the model `name` gives each token of `student_tokenizer` the same id."""
    if not name:
        raise InputError("Distillation needs a teacher; set algo.teacher, or teacher in Python, to a model or Hub id.")
    config, tokenizer = _load_metadata(name, args)
    student_ids, teacher_ids = get_tokenizer(student_tokenizer).get_vocab(), tokenizer.get_vocab()
    row_count = config.get_text_config().vocab_size
    teacher_ids = {token: index for token, index in teacher_ids.items() if index < row_count}
    if mismatches := [token for token, index in student_ids.items() if teacher_ids.get(token) != index]:
        token = min(mismatches, key=student_ids.__getitem__)
        raise InputError(
            f"teacher={name} has another tokenizer than the student: {len(mismatches):,} of {len(student_ids):,} "
            f"tokens differ, such as {token!r}, whose id is {student_ids[token]} in the student and "
            f"{teacher_ids.get(token, 'missing')} in the teacher. Choose a teacher from the student's model family."
        )


def count_teacher_bytes(name: str, args: StepConfig) -> float:
    return build_meta_model(_load_metadata(name, args)[0], args).num_parameters() * _get_dtype(args).itemsize


def _load_metadata(name: str, args: StepConfig) -> tuple[PreTrainedConfig, Any]:
    teacher_args = copy(args)
    teacher_args.model_init_kwargs = None  # they are the student's, as is any revision in them
    try:
        return load_config_and_tokenizer(name, teacher_args)
    except InputError as error:
        raise InputError(str(error).replace("model.name", "teacher")) from error


def _get_dtype(args: StepConfig) -> torch.dtype:
    return torch.bfloat16 if args.bf16 and args.distributed == "none" else torch.float32


class Teacher:
    """The model `name`, which may have another architecture than the student."""

    def __init__(self, name: str, args: StepConfig, accelerator: Accelerator) -> None:
        load_teacher = load_deferred_model if args.distributed in WEIGHT_SHARDING_MODES else load_model
        with restrict_hub_kernels(allowed=False):
            model = load_teacher(
                name, dtype=_get_dtype(args), device_map=None, trust_remote_code=args.trust_remote_code
            )
        remove_towers(model)
        self.model = model.requires_grad_(False).eval()
        self.identity = run_on_main_process(lambda: identify_base_model(name, revision=None))
        add_fused_lm_head(model, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
        if args.distributed == "none":  # `evaluate` may be called before `train`
            ModelEngine.prepare_frozen_model(model, accelerator, args)

    def score_rollout(self, rollout: Rollout, student_runner: MicroBatchRunner) -> tuple[Tensor, Tensor]:
        """Return the student's and the teacher's log-probs of the tokens in `rollout`, each (B, T)."""
        args, student = student_runner.args, student_runner.policy
        memory_manager = copy(student_runner.memory_manager)  # it shares the student's plan
        memory_manager.cast_weights = None
        runner = MicroBatchRunner(self.model, args, student_runner.accelerator, memory_manager)
        batches = MiniBatches(rollout, rollout.loss_mask, args)
        with use_reference_model(student, self.model, args) as model:
            teacher_logps = runner.score_tokens(model, batches)
        return student_runner.score_tokens(student, batches), teacher_logps
