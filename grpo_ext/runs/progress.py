"""The progress bar of a training run."""

import logging
from typing import Any

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

_BAR_FORMAT = "step {unit} |{bar}| {remaining} left{postfix}{desc}"


class ProgressBar:
    """Shows a bar with the latest reward and accuracy, or one line per step if `show_bar` is False."""

    def __init__(self, step: int, tokens: int, steps: int, token_limit: int | None, show_bar: bool) -> None:
        self._max_steps, self._token_limit = steps, token_limit
        fraction, position = self._compute_progress(step, tokens)
        options: dict[str, Any] = {"bar_format": _BAR_FORMAT, "smoothing": 0.1, "mininterval": 0, "miniters": 0}
        self._bar = tqdm(initial=fraction, total=1, unit=position, disable=not show_bar, **options)

    def _compute_progress(self, step: int, tokens: float) -> tuple[float, str]:
        """Return the completed fraction of the nearer limit (steps or tokens), and the text that describes it."""
        if self._token_limit is None:
            return step / self._max_steps, f"{step}/{self._max_steps}"
        fraction = max(step / self._max_steps, min(tokens / self._token_limit, 1))
        return fraction, f"{step}, {tokens:,}/{self._token_limit:,} tokens"

    def set_phase(self, name: str) -> None:
        """Show the `name` of the current phase, because one step can take minutes."""
        self._bar.set_description_str(f" [{name}]")

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        summary = _format_metrics(metrics, "")
        fraction, position = self._compute_progress(step, metrics["total_generated_tokens"])
        if self._bar.disable:
            print(f"step {position}: {summary}", flush=True)
        self._bar.unit = position
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update(fraction - self._bar.n)
        if metrics["hit_round_cap"]:
            logger.info(
                f"step {step}: {metrics['rounds']} rounds found too few groups with both better and worse answers"
            )

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        logger.info(f"held out, step {step}: {_format_metrics(metrics, 'eval_')}")
        for source in (name.partition("/")[2] for name in metrics if name.startswith("eval_scored/")):
            logger.info(f"  {source}: {_format_metrics(metrics, 'eval_', f'/{source}')}")

    def close(self) -> None:
        self._bar.set_description_str("", refresh=False)
        self._bar.close()


def _format_metrics(metrics: dict[str, float], prefix: str, suffix: str = "") -> str:
    formats = {"reward": ".3f", "accuracy": ".1%", "teacher_kl": ".3f", "truncated": ".1%", "problems": "d"}
    keys = {name: f"{prefix}{name}{suffix}" for name in formats}
    return ", ".join(f"{name} {metrics[key]:{formats[name]}}" for name, key in keys.items() if key in metrics)
