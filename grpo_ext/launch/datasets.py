"""Loading of a job's training and held-out datasets, with notes on selected columns and on excluded rows."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from datasets import Dataset

from grpo_ext.config.schema import DataConfig, TaskConfig
from grpo_ext.data.columns import ColumnMapping
from grpo_ext.data.conversations import has_system_message
from grpo_ext.data.dataset import as_dataset, build_prompt_column
from grpo_ext.data.identity import compute_table_ids
from grpo_ext.data.preprocessing import PreprocessingOptions, preprocess_table, report_invalid_rows
from grpo_ext.data.prompts import TokenizeFunction, find_overlong_prompts
from grpo_ext.data.reasoning_gym import generate_reasoning_gym_splits
from grpo_ext.data.seeds import SEEDS_PRESET, generate_seed_splits
from grpo_ext.data.sources import DATASET_GENERATORS, VALIDATION_GENERATORS, read_splits
from grpo_ext.evals.held_out import SPLIT_VERSION, compute_split_digest, select_deterministic_sample, split_held_out
from grpo_ext.launch.rewards import resolve_reward_options, uses_verifier
from grpo_ext.runs.directory import compute_json_digest
from grpo_ext.validation import InputError

_PROMPT_SAMPLE_SIZE = 10_000


def load_datasets(
    settings: TaskConfig,
    notes: list[str],
    on_split: Callable[[str], None] = lambda digest: None,
    split_version: int = SPLIT_VERSION,
) -> dict[str, Dataset]:
    """Return the dataset `train` and, if evaluation is enabled, `held out`: a sample of `data.eval_size` questions."""
    splits = load_problems(settings, notes, on_split, split_version)
    if "held out" in splits:
        splits["held out"] = sample_problems(splits["held out"], settings, split_version)
    return {split: as_dataset(rows, settings.prompt.system) for split, rows in splits.items()}


def load_problems(
    settings: TaskConfig, notes: list[str], on_split: Callable[[str], None], split_version: int
) -> dict[str, pd.DataFrame]:
    """Return the table `train` and, if evaluation is enabled, `held out`. Messages for the user go into `notes`.

    If the test split is taken from the training data, `on_split` is called with a digest of its questions.
    """
    data, system_prompt = settings.data, settings.prompt.system
    is_seeds = data.name == SEEDS_PRESET and data.path is None
    train_table, test_table = _generate_seeds(settings) if is_seeds else load_tables(data)
    splits = {"train": train_table if is_seeds else read_problems(train_table, settings, "train", notes)}
    if data.validation and not settings.eval_every:
        raise InputError("data.validation has no effect with eval_every=0; unset it, or set eval_every above 0.")
    if settings.eval_every:
        if test_table is None:
            splits["train"], test = _split_problems(splits["train"], settings, split_version)
            on_split(compute_split_digest(build_identity_table(test, settings)))
            notes.append(f"There is no test split, so {len(test):,} rows are held out, the same for every seed.")
        if data.validation and data.name in VALIDATION_GENERATORS and data.path is None:
            test = read_problems(VALIDATION_GENERATORS[data.name](), settings, "validation", notes)
        elif data.validation:
            splits["train"], test = _split_problems(splits["train"], settings, split_version)
            notes.append(f"{len(test):,} training rows are held out for validation, and the test split is not used.")
        elif test_table is not None:
            test = test_table if is_seeds else read_problems(test_table, settings, "test", notes)
            test_ids, train_ids = (
                compute_table_ids(build_identity_table(rows, settings)) for rows in (test, splits["train"])
            )
            if overlap_count := np.isin(test_ids, train_ids).sum():
                notes.append(f"{overlap_count:,} of the {len(test):,} test questions are in the training data too.")
        splits["held out"] = test
    if system_prompt and "prompt" in splits["train"]:
        prompt_count = has_system_message(build_prompt_column(splits["train"])).sum()
        if prompt_count:
            notes.append(f"{prompt_count:,} training prompts have a system message, which overrides prompt.system.")
    elif _uses_code_reward(settings) and not uses_verifier(settings) and "\\boxed" in (system_prompt or ""):
        notes.append("prompt.system asks for a boxed answer, but reward=code scores a program; set prompt=code.")
    return splits


def _uses_code_reward(settings: TaskConfig) -> bool:
    return "code" in settings.reward and settings.reward["code"].function is None


def build_identity_table(problems: pd.DataFrame, settings: TaskConfig) -> pd.DataFrame:
    """Return a table with the index of `problems`, whose questions identify them when they are split or sampled.

    An environment may build its problem from any column, so with `env.factory` the question is a digest of the row.
    """
    if not settings.env.factory:
        return problems
    rows = problems.drop(columns="prompt", errors="ignore").to_dict("records")
    return pd.DataFrame({"question": list(map(compute_json_digest, rows))}, problems.index)


def sample_problems(problems: pd.DataFrame, settings: TaskConfig, split_version: int = SPLIT_VERSION) -> pd.DataFrame:
    """Return `data.eval_size` distinct rows of `problems`."""
    table = build_identity_table(problems, settings)
    return problems.loc[select_deterministic_sample(table, settings.data.eval_size, split_version).index]


def _split_problems(problems: pd.DataFrame, settings: TaskConfig, version: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    train, held_out = split_held_out(build_identity_table(problems, settings), version)
    return problems.loc[train.index], problems.loc[held_out.index]


def _generate_seeds(settings: TaskConfig) -> tuple[pd.DataFrame, pd.DataFrame]:
    if not settings.env.factory:
        raise InputError("data=seeds has no questions, so it needs an environment that builds them; set env.factory.")
    if uses_verifier(settings):
        raise InputError("data=seeds has no answers for the verifier; set reward=environment, or a reward function.")
    keys = {"subset", "task", "task_args", "question_column", "answer_column", "decimal_comma"}
    unused = [f"data.{key}" for key in settings.data.model_dump(include=keys, exclude_defaults=True)]
    if unused or settings.prompt.template is not None:
        raise InputError(f"{[*unused, 'prompt.template'][0]} has no effect with data=seeds; remove it.")
    return generate_seed_splits()


def get_column_mapping(data: DataConfig) -> ColumnMapping:
    return ColumnMapping(data.question_column, data.answer_column)


def read_problems(table: pd.DataFrame, settings: TaskConfig, split: str, notes: list[str]) -> pd.DataFrame:
    data = settings.data
    options = PreprocessingOptions(
        columns=get_column_mapping(data),
        uses_verifier=uses_verifier(settings),
        keep_extra_columns=bool(data.task or settings.env.factory)
        or any(reward.function for reward in settings.reward.values()),
        extra_column_readers="the environment and reward functions" if settings.env.factory else "reward functions",
        drop_unusable=data.drop_unusable,
        decimal_comma=data.decimal_comma,
        template=settings.prompt.template,
        code_options=resolve_reward_options(settings)["code"] if _uses_code_reward(settings) else None,
    )
    problems, table_notes = preprocess_table(table, options, _format_source_name(data, split))
    notes += table_notes
    return problems


def load_tables(data: DataConfig) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    if data.name == "reasoning_gym" and data.path is None and data.subset is None:
        return generate_reasoning_gym_splits(data.task, data.task_args or {})
    if data.task is not None or data.task_args is not None:
        raise InputError(
            "data.task and data.task_args apply only to data=reasoning_gym, without data.path or data.subset; "
            "select that data, or remove them."
        )
    if data.path is not None:
        return read_splits(data.path, data.subset, get_column_mapping(data))
    if data.name in DATASET_GENERATORS and data.subset is None:
        return DATASET_GENERATORS[data.name]()
    raise InputError(
        "data.path is not set; set it to a file, a directory or a Hub id, or use data=arithmetic or data=countdown."
    )


def _format_source_name(data: DataConfig, split: str) -> str:
    return f"{data.path or data.name} ({split})"


def filter_overlong_prompts(
    datasets: dict[str, Dataset],
    settings: TaskConfig,
    context_length: int | None,
    tokenize: TokenizeFunction,
    notes: list[str],
) -> dict[str, Dataset]:
    """Return `datasets` without the prompts that exceed `data.max_prompt_length` or the model's `context_length`.

    Such prompts raise `InputError` unless `data.drop_unusable` is set, which reports them in `notes` instead. Prompts
    are never truncated.
    """
    data, completion_length = settings.data, settings.max_completion_length
    limits = {}
    if context_length is not None:
        context_description = f"the {context_length} positions of {settings.model.name}"
        if context_length <= completion_length:
            raise InputError(
                f"No prompt fits in {context_description} with max_completion_length={completion_length}. "
                "Lower max_completion_length."
            )
        reason = f"{context_description} minus max_completion_length={completion_length}"
        limits[context_length - completion_length] = reason, "Lower max_completion_length, shorten the prompts"
    if data.max_prompt_length is not None:
        limits[data.max_prompt_length] = (
            "data.max_prompt_length",
            "Increase data.max_prompt_length, shorten the prompts",
        )
    if not limits:
        return datasets
    limit, filtered = min(limits), {}
    for split, dataset in datasets.items():
        max_overlong = math.inf if data.drop_unusable else _PROMPT_SAMPLE_SIZE
        # An explicit data.max_prompt_length is checked on every prompt, not on a sample.
        max_consecutive_valid = math.inf if limit == data.max_prompt_length else _PROMPT_SAMPLE_SIZE
        overlong, unchecked_count = find_overlong_prompts(dataset, tokenize, limit, max_overlong, max_consecutive_valid)
        rows = dataset.data.column("data_row").to_numpy()[overlong].tolist()
        (reason, remedy), source = limits[limit], _format_source_name(data, split)
        defect = f"a prompt of over {limit:,} tokens ({reason})"
        notes += report_invalid_rows(
            source, defect, rows, data.drop_unusable, remedy, is_lower_bound=unchecked_count > 0
        )
        if unchecked_count:
            notes.append(
                f"{source}: {unchecked_count:,} prompts were not tokenized, because {_PROMPT_SAMPLE_SIZE:,} prompts "
                f"with more bytes fit the model. Set data.max_prompt_length={limit} to check every prompt."
            )
        if len(overlong) == len(dataset):
            raise InputError(f"{source} has no prompt within {limit:,} tokens ({reason}). {remedy}, or use other data.")
        filtered[split] = dataset.select(np.delete(np.arange(len(dataset)), overlong)) if overlong else dataset
    return filtered
