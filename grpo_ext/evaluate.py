"""The evaluation command: `python -m grpo_ext.evaluate run=RUN tasks=[gsm8k,math500]`. `--help` lists the settings."""

from typing import Any

from grpo_ext.evaluation.config import parse_eval_config
from grpo_ext.launch.command import run_hydra


def _run_evaluation(values: dict[str, Any]) -> None:
    settings = parse_eval_config(values)
    sources = settings.find_model_sources()
    from grpo_ext.evaluation.evaluator import evaluate_models

    evaluate_models(settings, sources)


def main() -> None:
    run_hydra("evaluate", _run_evaluation)


if __name__ == "__main__":
    main()
