"""The start-up line that tells a Python program which of its defaults differ from TRL's."""

from enum import Enum
from typing import Any

import trl

from grpo_ext.config.fields import get_field_spec
from grpo_ext.config.step_config import StepConfig
from grpo_ext.config.trl_options import TRLBatchSizes
from grpo_ext.config.unsupported import get_defaults


def describe_different_defaults(args: StepConfig) -> str | None:
    """Return one line with each default of `args` that is in force and differs from TRL's, or None if none does."""
    own_defaults = get_defaults(type(args))
    trl_defaults = {name: value for name, value in get_defaults(trl.GRPOConfig).items() if value != own_defaults[name]}
    trl_defaults["bf16"] = not args.fp16
    if not args.has_trl_batch_fields:
        trl_prompt_count = TRLBatchSizes(args.world_size).rollout_rows / args.num_generations
        trl_defaults |= {"prompts_per_step": trl_prompt_count, "updates_per_step": 1}
    differences = [
        f"{name}={_format_value(getattr(args, name))} (TRL: {_format_value(value)})"
        for name, value in trl_defaults.items()
        if name not in args.explicit_names and getattr(args, name) != value and _is_in_force(name, args)
    ]
    if args.optimizer_steps_per_step > 1 and not args.has_trl_batch_fields:
        differences.append(f"optimizer steps in each step: {args.optimizer_steps_per_step} (TRL: 1)")
    return f"defaults that differ from TRL's: {', '.join(sorted(differences))}" if differences else None


def _is_in_force(name: str, args: StepConfig) -> bool:
    spec = get_field_spec(name)
    if name.startswith("vllm_"):
        return args.use_vllm and (not spec.vllm_modes or args.vllm_mode in spec.vllm_modes)
    conditions = {
        "use_bias_correction_kl": args.max_beta != 0 and not args.kl_in_reward,
        "eval_on_start": args.eval_strategy != "no",
        "num_generations_eval": args.eval_strategy != "no",
        "save_total_limit": args.save_strategy != "no",
        "use_cache": False,  # it is only copied into the saved model
    }
    return conditions.get(name, spec.has_effect and not spec.is_batch_size and not args.unused.get(name))


def _format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value.value if isinstance(value, Enum) else value)
