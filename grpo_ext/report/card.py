"""The model card of a run. It may be published, so it contains no local path, problem or completion."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from grpo_ext.config.fields import get_field_spec
from grpo_ext.report.markdown import escape_markdown, render_table_section
from grpo_ext.report.results import read_run
from grpo_ext.report.scores import is_training_evaluation
from grpo_ext.report.statistics import compute_mean_interval
from grpo_ext.report.tables import Table, describe_exclusions, format_interval, format_score
from grpo_ext.runs.config import get_algorithm_name, get_base_model_name, get_trainer_args, split_source_configs
from grpo_ext.runs.directory import RunDirectory

_USAGE_TEMPLATE = """```python
from transformers import {loader}, AutoTokenizer

name = {source!r}
tokenizer, model = AutoTokenizer.from_pretrained(name), {loader}.from_pretrained(name)
prompt = {prompt!r}
inputs = {encode}
output = model.generate(**inputs, max_new_tokens={tokens}, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))
```"""


def render_model_card(
    directory: RunDirectory,
    step: int,
    name: str | None,
    note: str = "",
    tags: Collection[str] = (),
    is_final: bool = False,
    loader: str = "AutoModelForCausalLM",
) -> str:
    """Return the model card of the weights at `step` of the run in `directory`.

    `name` is the model's Hub ID, if it has one. `is_final` is True for the weights in `model/`. `loader` is the
    transformers class that the usage example loads.
    """
    config = directory.read_config()
    algo, base = get_algorithm_name(config), get_base_model_name(config) or ""
    is_best = is_final and get_trainer_args(config)["load_best_model_at_end"]
    sources = [source["data"] for source in split_source_configs(config).values() if "data" in source]
    metadata = {
        "base_model": get_hub_id(config, base),
        "datasets": [data["path"] for data in sources if get_hub_id(config, data.get("path") or "")],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": sorted({"grpo_ext", "trl", algo, *tags}),
    }
    base_name = Path(base).name or "model"
    summary = f"{get_hub_id(config, base) or base_name}, trained with {algo}"
    if sources:
        summary += f" on {' and '.join(_format_dataset_name(config, data) for data in sources)}"
    summary += f" for {step:,} steps, using grpo_ext. "
    if is_best:
        summary += "These are the weights of its best step. "
    if environment := config["resolved"].get("environment"):
        summary += f"{describe_missing_environment(environment)} "
    summary += note
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value})
    title = Path(name).name if name else f"{base_name}-{algo}"
    parts = [
        f"---\n{header}---",
        f"# {escape_markdown(title)}",
        escape_markdown(summary),
        *_render_scores(directory, step, is_best),
    ]
    parts += ["## Use", _render_usage_example(directory, name or "DIRECTORY_OR_HUB_ID", loader)]
    parts += render_table_section(Table("Training", ["Setting", "Value"], list(_build_setting_rows(config))))
    return "\n\n".join([*parts, "The licences of the base model and of the data apply.\n"])


def describe_missing_environment(names: str) -> str:
    return (
        f"The model was trained on multi-turn episodes with {names}. That code is not exported, so the model card's "
        "example and a Space run the model with no tools and no environment."
    )


def get_hub_id(config: dict[str, Any], name: str) -> str | None:
    """Return `name` if the run loaded it from the Hub, or None if it is a local file or directory."""
    return name if name in config.get("from_hub", ()) else None


def _format_dataset_name(config: dict[str, Any], data: dict[str, Any]) -> str:
    if not (path := data.get("path")):
        return f"{data['name']} ({data['task']})" if data.get("task") else data["name"]
    return get_hub_id(config, path) or Path(path).name or "local files"


def _render_scores(directory: RunDirectory, step: int, is_best: bool) -> Iterator[str]:
    """Yield the paragraphs of the scores section.

    If `is_best`, `model/` holds the best step's weights. Training scored the last step's, so its scores are omitted.
    """
    run, rows = read_run(directory, None, step), []
    for eval_key, scores in run.final_scores.items():
        is_scored, is_fraction = np.isfinite(scores), eval_key.is_fraction
        if not is_scored.any() or (is_best and is_training_evaluation(eval_key.name)):
            continue
        untrained = run.untrained_scores.get(eval_key, np.full_like(scores, np.nan))[is_scored]
        untrained_mean = np.nanmean(untrained) if np.isfinite(untrained).any() else None
        rows.append(
            [
                eval_key.label,
                f"{eval_key.metric} %" if is_fraction else eval_key.metric,
                f"{is_scored.sum():,}{describe_exclusions(len(run.excluded_indices[eval_key]))}",
                format_score(untrained_mean, is_fraction),
                format_interval(compute_mean_interval(scores[is_scored][None], is_fraction), is_fraction),
            ]
        )
    if not rows:
        yield "These weights have no score on record."
        return
    caption = "One run. The intervals cover the choice of problems, and another seed may score differently."
    yield from render_table_section(
        Table("Scores", ["Test", "Metric", "Problems", "Untrained", "Trained [95%]"], rows, caption)
    )


def _render_usage_example(directory: RunDirectory, name: str, loader: str) -> str:
    prompt_settings, question = directory.read_prompt_settings(), "YOUR QUESTION"
    system, options = prompt_settings["prompt"]["system"], directory.read_args()["chat_template_kwargs"]
    prompt: Any = [{"role": "user", "content": question}]
    if system:
        prompt.insert(0, {"role": "system", "content": system})
    template_arguments = f", **{options!r}" if options else ""
    encode = (
        f'tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt"{template_arguments})'
    )
    if prompt_settings["plain_prompts"]:
        prompt, encode = question, 'tokenizer(prompt, return_tensors="pt")'
    return _USAGE_TEMPLATE.format(
        loader=loader, source=name, prompt=prompt, encode=encode, tokens=prompt_settings["max_completion_length"]
    )


def _build_setting_rows(config: dict[str, Any]) -> Iterator[list[str]]:
    resolved = config["resolved"]
    args, overridden_keys = resolved["args"], {*config.get("algo", ()), *config.get("trainer", ())}
    sections = {
        f"{name}/{source}" if source else name: reward
        for source, source_config in split_source_configs(config).items()
        for name, reward in source_config.get("reward", {}).items()
        if name != "environment" or reward.get("function")
    }
    names = [*sections, *resolved["reward_funcs"][len(sections) :]]  # the environment's functions come last
    pairs = zip(args["reward_weights"] or [1] * len(names), names, strict=True)
    rewards = [pair for pair in pairs if pair != (0, "environment_success")]
    functions = {name: reward.get("function") for name, reward in sections.items()}
    function_labels = {name: f" ({Path(function).name})" for name, function in functions.items() if function}
    if teacher := args.get("teacher"):
        yield ["teacher", Path(teacher).name]
    else:
        yield ["reward", " + ".join(f"{weight:g} × {name}{function_labels.get(name, '')}" for weight, name in rewards)]
    if adapter := resolved.get("adapter"):
        peft_name = config.get("peft", {}).get("name", "qlora" if "quantization" in config else "lora")
        yield ["peft", f"{peft_name}, r={adapter.get('r')}, lora_alpha={adapter.get('lora_alpha')}"]
    for key, value in args.items():
        is_numeric_override = key in overridden_keys and isinstance(value, int | float)  # includes booleans
        if is_numeric_override or (get_field_spec(key).is_on_card and value is not None):
            yield [key, str(value)]
    yield ["versions", ", ".join(f"{name} {version}" for name, version in config["versions"].items())]
