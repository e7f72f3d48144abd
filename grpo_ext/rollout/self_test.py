"""The start-up self-test on an accelerator: a fast path's log-probs against the model's plain forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_ext.rollout.interface import Completion
from grpo_ext.validation import TrainingStoppedError

SELF_TEST_ROW_COUNT = 8
_SELF_TEST_TOKEN_COUNT = 256  # of each completion; enough to cross several pages of the KV cache
# Mean absolute gaps. Rounding to bf16 gives real models about 0.03, and a wrong mask or position gives more than 1.
_TOLERANCES = {torch.float32: 0.02, torch.bfloat16: 0.3, torch.float16: 0.3}


class SelfTestError(TrainingStoppedError):
    """A fast path does not compute the model's log-probs."""


def check_logp_gaps(paths: str, gaps: Tensor, temperature: float, dtype: torch.dtype, is_compiled: bool) -> None:
    """Raise `SelfTestError` if the log-prob `gaps` between the two code paths named in `paths` exceed rounding."""
    gap, tolerance = gaps.abs().mean().item(), _TOLERANCES[dtype] / min(temperature, 1)
    if not gap <= tolerance:
        remedy = "Set trainer.share_prompts=false (share_prompts=False in Python) to use the plain forward pass."
        if is_compiled:
            remedy += " trainer.compile_layers=false turns off compilation alone, and may be enough."
        raise SelfTestError(
            f"The self-test failed: the log-probs of {paths} differ by "
            f"{gap:.3g} per token, and the tolerance is {tolerance:.3g}. {remedy}"
        )


@torch.no_grad()
def check_sampler(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    groups: Sequence[Sequence[Completion]],
    temperature: float,
    dtype: torch.dtype,
    is_compiled: bool,
) -> None:
    """Compare the log-probs of a few completions in `groups` with those of `model`. Call it under autocast."""
    rows = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
    gaps, temperature = [], temperature or 1.0
    for prompt, completion in rows[:: -(-len(rows) // SELF_TEST_ROW_COUNT)]:
        ids = completion.ids[:_SELF_TEST_TOKEN_COUNT]
        tokens = torch.tensor([prompt + ids], device=model.device)
        logits = model(input_ids=tokens[:, :-1], logits_to_keep=len(ids), use_cache=False).logits[0]
        expected = (logits.float() / temperature).log_softmax(dim=1).gather(1, tokens[0, -len(ids) :, None])
        gaps.append(expected[:, 0].cpu() - torch.tensor(completion.logps[: len(ids)]))
    paths = "the local sampler and the model's plain forward pass"
    check_logp_gaps(paths, torch.cat(gaps), temperature, dtype, is_compiled)
