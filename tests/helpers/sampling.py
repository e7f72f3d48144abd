"""Sampling from a tiny model, and the reference log-probs of its plain forward pass."""

from dataclasses import replace

import torch

from grpo_ext.rollout import LocalSampler, Sampling
from grpo_ext.rollout.interface import TurnRequest
from helpers.tiny import STOP_IDS

PROMPTS = [[5], [7, 8, 9], [4, 20, 11, 6, 9, 13, 17, 5, 8, 21, 10], [7, 8, 9], [12, 19, 4, 4, 16, 22]]
SAMPLING = Sampling(num_generations=6, max_tokens=14, stop_ids=STOP_IDS)


def sample_groups(model, sampling=SAMPLING, prompts=PROMPTS, seeds=None, dtype=torch.float32, memory_gb=1.0, **options):
    sampler = LocalSampler(model, dtype, memory_gb, **options)
    with sampler.current_weights():
        return sampler.sample(prompts, seeds or range(len(prompts)), sampling)


def compute_episode_logp_errors(sampler, prompts, sampling, turn_tokens):
    """Play three turns in lockstep, and return each log-prob's distance from that of the plain forward pass."""
    size, model, turns = sampling.num_generations, sampler.model, []
    requests = [TurnRequest(row, row // size, prompts[row // size], turn_tokens) for row in range(size * len(prompts))]
    with sampler.open_session(list(map(len, prompts)), sampling, environment_tokens=20) as session:
        for turn in range(3):
            session.submit_turns(requests)
            completions = {}
            while len(completions) < len(requests):
                completions.update(session.decode_step())
            for row, request in enumerate(requests):
                turns.append((request.context, completion := completions[row]))
                context = request.context + completion.ids + list(range(4, 5 + row % 7))
                sampled_count = request.sampled_count + len(completion.ids)
                requests[row] = replace(request, context=context, turn=turn + 1, sampled_count=sampled_count)
    with model.device:
        errors = [torch.tensor(row.logps) - compute_reference_logps(model, context, row.ids) for context, row in turns]
    return torch.cat(errors).abs()


@torch.no_grad()
def compute_reference_logps(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
