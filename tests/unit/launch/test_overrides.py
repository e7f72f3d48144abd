"""Command-line values reach a job as typed, and no sweep saves the ones that it rejects."""

import pytest
import yaml

from grpo_ext import chat, check, evaluate, export, train
from grpo_ext.launch.command import run_command


@pytest.fixture
def collect_settings(run, monkeypatch):
    """Return a function that runs the training command without training, and returns the settings of its jobs."""

    def run_and_collect(*arguments):
        settings = []
        monkeypatch.setattr(
            "grpo_ext.launch.sweep.run_in_subprocess", lambda action, *arguments, imports: action(*arguments)
        )
        monkeypatch.setattr(train, "main", lambda: run_command("train", settings.append))
        run(*arguments)
        return settings

    return run_and_collect


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (train, "data.path"),
        (train, "trainer.run_name"),
        (check, "reward.mine.function"),
        (evaluate, "data.path"),
        (evaluate, "run"),
        (chat, "run"),
        (export, "output_dir"),
    ],
)
def test_a_text_value_is_taken_as_typed_by_every_command(command, key, run, capsys):
    for text in ("données.csv", "data (1).csv", "1.10", "year=2024/it's, [b].csv"):
        run(f"{key}={text}", "--cfg", "job", command=command)
        value = yaml.safe_load(capsys.readouterr().out)
        for name in key.split("."):
            value = value[name]
        assert value == text


def test_lists_and_sweeps_keep_their_elements_as_typed(run, collect_settings, capsys):
    run("run=[1.10,résumé (1)]", "--cfg", "job", command=evaluate)
    assert yaml.safe_load(capsys.readouterr().out)["run"] == ["1.10", "résumé (1)"]
    jobs = collect_settings("-m", r"data.path=données.csv,data (1).csv,1.10,'a,b',c\ \(d\)", "learning_rate=1.10")
    assert [job.data.path for job in jobs] == ["données.csv", "data (1).csv", "1.10", "a,b", "c (d)"]
    assert jobs[0].learning_rate == 1.1


@pytest.mark.parametrize("name", ["1.10", "1e3", "1_000", "essai (é)"])
def test_output_dir_is_created_under_the_typed_name(name, collect_settings, tmp_path):
    [settings] = collect_settings(f"output_dir={name}")
    assert settings.output_dir == name
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_commands_started_together_get_different_directories(collect_settings):
    directories = [collect_settings()[0].output_dir for _ in range(5)]
    assert len(set(directories)) == len(directories)


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=submitit_local"]])
@pytest.mark.parametrize("override", ["trainer.hf_token=dummy-credential", "api_key=dummy-credential"])
def test_a_rejected_override_is_not_saved(override, launcher, run, tmp_path):
    with pytest.raises(SystemExit, match=override.partition("=")[0]):
        run("-m", "seed=0,1", override, *launcher)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"dummy-credential" in path.read_bytes()]
