"""A helper that prepares jobs as if this machine had GPUs."""

from dataclasses import replace
from types import SimpleNamespace

from accelerate import DistributedType
from check_gpu import prepare_job_from_overrides
from shapes import build_checkpoint_config


def prepare_gpu_job(preset, overrides, tiny_job, tmp_path, gpu_count=1, use_vllm=False):
    """Return the job as it would be configured on `gpu_count` GPUs. It can be estimated, but not trained."""
    base_overrides = [f"model={preset}", tiny_job[0], "data=arithmetic", "prompt.system=null", f"output_dir={tmp_path}"]
    job = prepare_job_from_overrides([*base_overrides, "max_completion_length=400", *overrides.split()])
    args, has_16_bit_base = job.args, job.peft_config is not None and job.args.distributed == "none"
    vars(args).update(
        use_cpu=False, bf16=True, use_vllm=use_vllm, vllm_enable_sleep_mode=use_vllm, max_completion_length=512
    )
    vars(args).update(activation_checkpointing=None, gradient_checkpointing=None)
    args.compile_layers = job.settings.peft.name != "qlora"
    args.model_init_kwargs = {"dtype": "bfloat16"} if has_16_bit_base else None
    args.distributed_state = SimpleNamespace(num_processes=gpu_count, distributed_type=DistributedType.MULTI_GPU)
    job.sources[0].first_prompt = "1" * 150
    return replace(job, model_config=build_checkpoint_config(preset))
