"""Tests that redaction removes credentials from a run's records and leaves its settings usable."""

import pytest
import yaml

from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.secrets import redact_secrets
from helpers.checkpoints import EVERY_STEP, train_until_interrupt
from helpers.tiny import run_trainer

RANDOM_KEY = "d4mmy0000key1111abcd2222"


@pytest.mark.parametrize(
    ("variable", "value", "settings"),
    [
        ("POSTGRES_PASSWORD", "postgres", {"path": "postgres/q.csv", "system": "You write postgres queries."}),
        ("DB_PASSWORD", "my_project", {"path": "my_project/q.csv", "from_hub": ["me/my_project"]}),
        ("CACHE_KEY", "Qwen2.5-0.5B", {"model": {"name": "Qwen/Qwen2.5-0.5B"}}),
        ("SORT_KEY", "question", {"question_column": "question", "prompt": "Answer the question."}),
        ("HF_TOKEN_PATH", "/srv/tokens", {"notes": ["/srv/tokens/q.csv has 3 rows"]}),
        ("UNRELATED", "", {"path": "sk-learn-questions-2024-v2.csv"}),
    ],
)
def test_ordinary_settings_are_unchanged(variable, value, settings, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert redact_secrets(settings) == settings


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("postgres", "DB_PASSWORD=postgres", "DB_PASSWORD=<REDACTED>"),
        ("postgres", "{'DB_PASSWORD': 'postgres'}", "{'DB_PASSWORD': '<REDACTED>'}"),
        ("postgres", "postgres://me:postgres@db/postgres", "postgres://me:<REDACTED>@db/postgres"),
        (RANDOM_KEY, f"https://host/{RANDOM_KEY}/q.csv", "https://host/<REDACTED>/q.csv"),
        ("", f"hf_{'a' * 34} and sk-proj-{RANDOM_KEY}", "<REDACTED> and <REDACTED>"),
    ],
)
def test_credentials_are_redacted_under_any_key(value, text, expected, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", value)
    assert redact_secrets({"path": text, "completion": [text]}) == {"path": expected, "completion": [expected]}


def test_a_setting_that_contains_a_password_by_coincidence_is_recorded(run, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres" / "q.csv").write_text("question,answer\n" + "".join(f"{n}+1=,{n + 1}\n" for n in range(40)))
    run(*tiny_job, "data.path=postgres/q.csv", "steps=1", "eval_every=0", "output_dir=run")
    assert RunDirectory(tmp_path / "run").read_config()["data"]["path"] == "postgres/q.csv"


def test_a_run_whose_settings_were_redacted_resumes(model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 2}
    train_until_interrupt("gpg", model_path(), tmp_path, 1, **settings)
    config = RunDirectory(tmp_path).read_config()
    config["resolved"]["model"] = config["resolved"]["model"].replace("models", "<REDACTED>")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    run_trainer("gpg", model_path(), tmp_path, **settings)
    assert RunDirectory(tmp_path).read_config()["resolved"]["model"] == model_path()
