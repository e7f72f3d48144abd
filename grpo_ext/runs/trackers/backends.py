"""One backend class per experiment tracker. Each imports its library only when it is instantiated."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from grpo_ext.patches import set_wandb_defaults
from grpo_ext.runs.trackers.visibility import check_trackio_visibility

logger = logging.getLogger(__name__)

_DEFAULT_PROJECT = "grpo_ext"
_WANDB_DEFAULTS = {
    "ERROR_REPORTING": "false",
    "CONSOLE": "off",  # otherwise wandb intercepts every `print`, which can then fail when wandb does
    "LOGIN_TIMEOUT": "60",  # neither timeout has a limit by default
    "FINISH_TIMEOUT": "120",
}


@dataclass(frozen=True)
class TrackedRun:
    id: str  # unchanged when the run resumes
    name: str
    project: str | None
    group: str | None
    config: dict[str, Any]
    directory: Path
    start_step: int  # 0, or the step of the checkpoint that the run resumes from


class TrackerBackend(Protocol):
    last_step: int  # the last step that the tracker has stored; stored steps cannot be replaced

    def log(self, step: int, metrics: dict[str, float], tables: dict[str, pd.DataFrame]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoardBackend:
    last_step = 0

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(run.directory / "tensorboard"), purge_step=run.start_step and run.start_step + 1
        )

    def log(self, step: int, metrics: dict[str, float], tables: dict[str, pd.DataFrame]) -> None:
        def format_cell(value: Any) -> str:
            """Escape `value` as HTML. TensorBoard renders text as Markdown, except inside an HTML block."""
            return "<br>".join(escape(str(value)).splitlines())

        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        for name, table in tables.items():
            rows = [list(table.columns), *table.to_numpy()]
            html = "".join(f"<tr>{''.join(f'<td>{format_cell(value)}</td>' for value in row)}</tr>" for row in rows)
            self._writer.add_text(name, f"<table>{html}</table>", step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandbBackend:
    def __init__(self, run: TrackedRun) -> None:
        set_wandb_defaults(_WANDB_DEFAULTS)
        import wandb

        options: dict[str, Any] = {"id": run.id, "name": run.name, "group": run.group, "config": run.config}
        options |= {"project": run.project or os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT)}
        options |= {"resume": "allow", "allow_val_change": True, "reinit": "create_new"}
        try:
            self._run = wandb.init(**options)
        except wandb.Error as error:
            logger.warning(f"wandb is logging offline; upload the run later with `wandb sync`. Cause: {error}")
            wandb.teardown()  # the wandb service still holds the run ID
            self._run = wandb.init(**options, mode="offline")
        # wandb's built-in step only increases, so it cannot record an evaluation that is logged late.
        self._run.define_metric("*", step_metric="step")
        self.last_step = self._run.summary.get("step", 0) if self._run.resumed else 0

    def log(self, step: int, metrics: dict[str, float], tables: dict[str, pd.DataFrame]) -> None:
        from wandb import Table

        self._run.log({"step": step} | metrics | {name: Table(dataframe=table) for name, table in tables.items()})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TrackioBackend:
    def __init__(self, run: TrackedRun) -> None:
        import trackio
        from trackio.sqlite_storage import SQLiteStorage

        check_trackio_visibility(run.config)
        # Trackio finds the run to resume by name, so the name must contain the run ID.
        project, name = run.project or _DEFAULT_PROJECT, run.name if run.id in run.name else f"{run.name}-{run.id}"
        self._run = trackio.init(
            project,
            name,
            run.group,
            config=run.config,
            resume="allow",
            space_id=run.config["trackio_space_id"],
            bucket_id=run.config["trackio_bucket_id"],
            private=run.config["hub_private_repo"] is not False,
            embed=False,  # in Colab, embedding would open a public link
        )
        self.last_step = SQLiteStorage.get_max_step_for_run(project, name) or 0

    def log(self, step: int, metrics: dict[str, float], tables: dict[str, pd.DataFrame]) -> None:
        from trackio import Table

        self._run.log(metrics | {name: Table(dataframe=table) for name, table in tables.items()}, step)

    def close(self, failed: bool) -> None:
        import trackio

        trackio.finish()


TRACKER_BACKENDS: dict[str, Callable[[TrackedRun], TrackerBackend]] = {
    "tensorboard": TensorBoardBackend,
    "wandb": WandbBackend,
    "trackio": TrackioBackend,
}
