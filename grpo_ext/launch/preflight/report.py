"""The output of the `check` command. The fast sections come first, and each is printed as soon as it is computed."""

import math
from textwrap import indent

from accelerate import PartialState

from grpo_ext.checkpoint.resume import format_finished_message
from grpo_ext.config.schema import TrainConfig
from grpo_ext.data.mixture import count_rows
from grpo_ext.envs.episode import FinishReason
from grpo_ext.launch import estimates
from grpo_ext.launch.job import TrainingJob, prepare_job
from grpo_ext.launch.job_source import JobSource
from grpo_ext.launch.preflight.dry_run import DryRunResult, execute_dry_run
from grpo_ext.launch.preflight.episodes import MASK_END, MASK_START, format_masked_tokens, summarize_episodes
from grpo_ext.launch.preflight.reference_answers import check_reference_answers
from grpo_ext.launch.rewards import uses_verifier
from grpo_ext.models.conversation import ConversationFormat
from grpo_ext.report.learning_rates import get_trial_limit
from grpo_ext.rewards.accuracy import ANSWER_COLUMN, VERDICT_COLUMN
from grpo_ext.rewards.arguments import get_message_text
from grpo_ext.rewards.code import VERDICT_COLUMN as CODE_VERDICT_COLUMN
from grpo_ext.rewards.verifier import Verdict, extract_reference_answer
from grpo_ext.rollout.groups import RolloutGroup, split_by_source
from grpo_ext.runs.disk import format_size
from grpo_ext.training.metrics import get_no_signal_remedy
from grpo_ext.validation import InputError, escape_control_characters

_MAX_PRINTED_GROUPS, _MAX_PRINTED_ROWS = 3, 8
_MIN_REPORTED_WAIT = 0.5  # the fraction of the rollout time


def run_preflight(settings: TrainConfig) -> None:
    """Print the report on the run that `settings` describes, and raise `InputError` if it cannot work."""
    job = prepare_job(settings)
    if job.resume_state.is_finished:
        raise InputError(format_finished_message(settings.output_dir))
    sizes = [
        source.add_name(f"{split}: {len(rows):,} problems")
        for source in job.sources
        for split, rows in source.datasets.items()
    ]
    _print_section("Data", *sizes, *job.notes)
    errors: list[str] = []
    for source in job.sources:
        if not settings.env.factory:  # an environment writes the opening messages, which the dry run shows
            _print_section(
                source.add_name("The first prompt, with the chat template applied"), _render_first_prompt(job, source)
            )
        if uses_verifier(source.settings):
            errors += map(source.add_name, _report_reference_answers(source))
    errors += _report_resources(job)
    if job.resume_state.checkpoint is not None:
        _print_section("This run resumes. Its checkpoint is not loaded, so there is no dry run.")
    elif not errors:
        _print_section(f"Dry run: one step from {settings.model.name}, whose result is discarded")
        dry_run = execute_dry_run(job)
        _print_samples(job, dry_run)
        if job.environment:
            _print_episodes(job, dry_run)
        errors = _report_learning_signal(job, dry_run)
        _print_time_estimate(job, dry_run)
    if errors:
        raise InputError("this run cannot work.\n" + indent("\n".join(errors), "- "))
    _print_section("This run can start.")


def _print_section(title: str, *lines: str) -> None:
    body = escape_control_characters("".join(f"{line}\n" for line in lines))
    PartialState().print(f"\n{title}\n{indent(body, '  ')}", end="", flush=True)


def _render_first_prompt(job: TrainingJob, source: JobSource) -> str:
    if job.environment is None:
        return source.first_prompt
    conversation = ConversationFormat(job.tokenizer, job.args, stop_ids=())
    prompt = source.datasets["train"][0]["prompt"]
    return job.tokenizer.decode(conversation.tokenize_prompt(prompt, job.environment.schemas))


def _report_reference_answers(source: JobSource) -> list[str]:
    """Print how many reference answers of each split are verifiable, and return the errors."""
    lines, errors = [], []
    for split, dataset in source.datasets.items():
        result, summaries = check_reference_answers(dataset), []
        if result.checked_count:
            verified_count = result.checked_count - result.failed_count
            summaries.append(f"{verified_count:,} of {result.checked_count:,} verify against themselves")
        if puzzle_count := len(dataset) - result.checked_count:
            summaries.append(f"{puzzle_count:,} are Countdown puzzles, which have no single reference answer")
        lines.append(f"{split}: {'; '.join(summaries)}")
        lines += [f"  row {row} cannot be matched: {_format_tail(answer)}" for row, answer in result.failed_examples]
        if result.failed_count > len(dataset) / 2:
            errors.append(
                f"{result.failed_count:,} of the {len(dataset):,} {split} reference answers cannot be matched by any "
                "completion. Each must be a short answer, or a solution that ends in `#### N` or `\\boxed{}`: "
                "fix them, or set data.answer_column."
            )
    _print_section(source.add_name("Reference answers"), *lines)
    return errors


def _report_resources(job: TrainingJob) -> list[str]:
    """Print the memory and disk estimates of `job`, and return the errors."""
    estimate, device = estimates.estimate_resources(job), job.args.device.type
    lines = [
        f"model: {estimate.parameter_count:,} parameters, {estimate.trainable_parameter_count:,} trained",
        f"memory: about {format_size(estimate.peak_bytes)} in each process, {format_size(estimate.state_bytes)} of it "
        f"weights, gradients and optimizers; this {device} has {format_size(estimate.capacity_bytes)}",
        f"disk: about {format_size(estimate.disk_bytes)}; {format_size(estimate.free_disk_bytes)} is free",
    ]
    if estimate.offloaded_bytes:
        lines.append(f"host memory: about {format_size(estimate.offloaded_bytes)} offloaded by each process")
    _print_section("Estimates", *lines, *estimates.find_resource_warnings(estimate))
    return estimates.find_resource_errors(job, estimate)


def _print_samples(job: TrainingJob, dry_run: DryRunResult) -> None:
    groups_by_source = split_by_source(sorted(dry_run.groups, key=lambda group: not group.has_signal()))
    count = math.ceil(_MAX_PRINTED_GROUPS / len(groups_by_source))
    for group in (group for groups in groups_by_source.values() for group in groups[:count]):
        example, episode = group.example, group.completions[0].episode
        lines = [f"question: {_format_tail(get_message_text(episode.prompt if episode else example['prompt']))}"]
        if example.get("answer") is not None:
            lines.append(f"reference answer: {_format_tail(extract_reference_answer(example['answer']))}")
        rows_by_reward = group.rewards.nan_to_num(-math.inf).argsort(descending=True, stable=True).tolist()
        lines += [_format_completion(job, group, row) for row in rows_by_reward[:_MAX_PRINTED_ROWS]]
        source_label = f" of {group.source}" if group.source else ""
        _print_section(f"The group of data row {example['data_row']}{source_label}", *lines)


def _format_completion(job: TrainingJob, group: RolloutGroup, row: int) -> str:
    scores = zip(job.reward_names, group.scores[row].tolist(), strict=True)
    parts = [f"{name} {score:.3g}" for name, score in scores if len(job.reward_names) > 1 and not math.isnan(score)]
    if group.completions[row].truncated:
        episode = group.completions[row].episode
        parts.append(f"truncated by {episode.finish_reason}" if episode else "truncated")
    elif VERDICT_COLUMN in group.extras and group.extras[VERDICT_COLUMN][row]:
        answer = group.extras[ANSWER_COLUMN][row]
        parts.append(f"{group.extras[VERDICT_COLUMN][row]}{f' {_format_tail(answer)}' if answer else ''}")
    elif (code_verdicts := group.extras.get(CODE_VERDICT_COLUMN)) and code_verdicts[row]:
        parts.append(code_verdicts[row])
    return ", ".join([f"reward {group.rewards[row]:.3g}", *parts]) + f": {_format_tail(group.texts[row])}"


def _print_episodes(job: TrainingJob, dry_run: DryRunResult) -> None:
    """Print a summary of all episodes, and one in full: if possible, one with several turns that was not truncated."""
    episodes = [row.episode for group in dry_run.groups for row in group.completions if row.episode]
    episode = max(episodes, key=lambda each: (each.events["turns"] > 1, each.finish_reason == FinishReason.DONE))
    _print_section("One episode: its opening prompt, which is masked", job.tokenizer.decode(episode.prompt_ids))
    _print_section(
        f"Its turns, where the masked spans are between {MASK_START} and {MASK_END}",
        format_masked_tokens(episode, job.tokenizer),
        f"finish reason: {episode.finish_reason}",
    )
    _print_section(f"All {len(episodes)} episodes", *summarize_episodes(episodes))


def _report_learning_signal(job: TrainingJob, dry_run: DryRunResult) -> list[str]:
    """Print how many of the dry run's groups have a learning signal, and return an error if none is usable."""
    groups, metrics = dry_run.groups, dry_run.metrics
    signal_count = sum(group.has_signal() for group in groups)
    lines = [
        f"{signal_count} of {len(groups)} groups ({signal_count / len(groups):.0%}) have a learning signal: "
        "their rewards differ"
    ]
    if "teacher_kl" in metrics:
        lines = [f"the KL divergence to the teacher is {metrics['teacher_kl']:.3g} per token"]
    if dry_run.refill_rule is not None:
        lines.append(f"{job.settings.algo.name} keeps {sum(map(dry_run.refill_rule.keeps, groups))} of them")
    lines += [
        f"{source}: {sum(group.has_signal() for group in members)} of {len(members)} groups"
        for source, members in split_by_source(groups).items()
        if source
    ]
    verdict_keys = {verdict.replace("_", " "): f"verdicts/{verdict}" for verdict in Verdict}
    key_by_label = {"truncated": "truncated"} | verdict_keys | {"right": "accuracy"}
    fractions = [f"{metrics[key]:.1%} {label}" for label, key in key_by_label.items() if key in metrics]
    lines.append(f"completions: {', '.join(fractions)}")
    lines += [f"{name}: mean {metrics.get(f'rewards/{name}/mean', math.nan):.3g}" for name in job.reward_names]
    _print_section("Signal", *lines)
    if dry_run.can_learn():
        return []
    remedy = get_no_signal_remedy(metrics)
    return [f"None of {len(groups)} sampled groups gives {job.settings.algo.name} a learning signal. {remedy}"]


def _print_time_estimate(job: TrainingJob, dry_run: DryRunResult) -> None:
    settings, round_count = job.settings, dry_run.estimate_round_count()
    tokens_per_step = (
        dry_run.metrics["generated_tokens"] / len(dry_run.groups) * settings.prompts_per_step * round_count
    )
    step_count = math.ceil(min(settings.steps, (settings.max_generated_tokens or math.inf) / tokens_per_step))
    evaluation_count = math.ceil(step_count / settings.eval_every) + 1 if settings.eval_every else 0
    problem_count = count_rows(job.datasets.get("held out", {}))

    def estimate_run(overlaps_waits: bool) -> tuple[float, str]:
        step_seconds, evaluation_seconds = dry_run.estimate_durations(job.args, problem_count, overlaps_waits)
        seconds = step_count * step_seconds + evaluation_count * evaluation_seconds
        return step_seconds, f"{seconds / 3600:,.1f} hours" if seconds > 7200 else f"{seconds / 60:.1f} minutes"

    step_seconds, duration = estimate_run(overlaps_waits=False)
    rounds = f", with {round_count} rounds of sampling" if round_count > 1 else ""
    lines = [
        f"about {step_seconds:.1f} s per step{rounds}",
        f"about {duration} for {step_count:,} steps and {evaluation_count} evaluations",
    ]
    wait_fraction = dry_run.wait_seconds / dry_run.metrics["rollout_time"]
    if wait_fraction > _MIN_REPORTED_WAIT and job.args.environment_threads and not job.args.max_concurrent_episodes:
        lines.append(
            f"{wait_fraction:.0%} of sampling was outside the model; if that is waiting for calls that do not slow "
            f"each other, the run takes about {estimate_run(overlaps_waits=True)[1]}"
        )
    if rates := settings.learning_rates:
        trial_limit = get_trial_limit(rates, settings.max_learning_rate_trials)
        lines.append(
            f"and up to as long for each of up to {trial_limit} learning-rate trials; the dry run used {rates[0]}"
        )
    _print_section("Time, if completions stay this long and no row is skipped", *lines)


def _format_tail(text: str) -> str:
    """Return the end of `text`, where the answer is, on one line of at most 120 characters."""
    text = " ".join(text.split())
    return f"«{text}»" if len(text) <= 120 else f"«…{text[-119:]}»"
