"""The implementation of a trainer's `push_to_hub`, which exports the finished run to the Hub."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo_ext.config.step_config import StepConfig
from grpo_ext.serving import hub
from grpo_ext.serving.config import ExportSettings
from grpo_ext.serving.export import PushOptions, export_model


def check_hub_repo(args: StepConfig) -> str:
    """Return the id of the repository that `args` pushes to, or raise `InputError` if a push to it would fail."""
    repo = args.hub_model_id or Path(str(args.output_dir)).absolute().name
    return hub.check_repo(repo, args.hub_private_repo is not False, "hub_private_repo")


def push_finished_run(
    args: StepConfig, commit_message: str | None = None, dataset_name: str | None = None, tags: Collection[str] = ()
) -> str:
    """Push a temporary export of the run in `args.output_dir` to the Hub, and return the repository's id."""
    note = f"The data is {dataset_name}." if dataset_name else ""
    options = PushOptions(commit_message, note, [tags] if isinstance(tags, str) else tags or ())
    repo, run_directory = check_hub_repo(args), str(Path(str(args.output_dir)).expanduser())
    with TemporaryDirectory(prefix=".push-", dir=run_directory) as temporary_directory:
        settings = ExportSettings(
            run=run_directory,
            trust_run_code=True,  # the caller has trained this run
            output_dir=f"{temporary_directory}/model",
            dtype=None,
            repo=repo,
            private=args.hub_private_repo is not False,
            space=None,
        )
        export_model(settings, settings.find_model_source(), options)
    return repo
