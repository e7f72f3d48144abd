"""Mixtures of data sources, from Python and from the command line."""

import json
import random

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict

from grpo_ext import check, compare, evaluate
from grpo_ext.data.mixture import interleave_sources
from grpo_ext.report.card import render_model_card
from grpo_ext.report.comparison import compare_runs
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.evaluations import read_results
from grpo_ext.validation import InputError
from helpers.checkpoints import EVERY_STEP, train_until_interrupt
from helpers.tiny import flatten_weights, make_trainer, read_jsonl, run_trainer

REWARD_SOURCE = """
def parity(completion_ids, answer, remainder=1, **kwargs):
    return [float(sum(ids) % 2 == remainder) for ids in completion_ids]

def by_level(completions, level, scale, **kwargs):
    return [scale * float(value) for value in level]
"""


def build_sources(start=0, size=7):
    """Return two sources with different columns."""
    numbers = range(start, start + size)
    return {
        "sums": Dataset.from_dict({"prompt": [f"{n}+1=" for n in numbers], "answer": [n + 1 for n in numbers]}),
        "words": Dataset.from_dict({"prompt": [f"abc {n}?" for n in numbers], "letters": [["a"]] * size}),
    }


def accuracy_reward(completion_ids, answer, **kwargs):
    return [sum(ids) % 2 for ids in completion_ids]


def code_accuracy_reward(completion_ids, letters, log_extra, **kwargs):
    log_extra("letters", letters)
    return [ids[0] % 2 for ids in completion_ids]


REWARDS = {"sums": accuracy_reward, "words": [code_accuracy_reward]}


@pytest.mark.parametrize("seed", range(10))
def test_sources_follow_their_weights_from_any_position(seed):
    generator = random.Random(seed)
    weights = [generator.choice([1, 1, 3, 0.1, generator.uniform(0.01, 9)]) for _ in range(generator.randint(1, 5))]
    sequence = interleave_sources(weights, 0, 200)
    for position in range(0, 190, 7):
        assert interleave_sources(weights, position, 9) == sequence[position : position + 9]
    for index, weight in enumerate(weights):
        positions = [position for source, position in sequence if source == index]
        assert positions == list(range(len(positions)))
        assert len(positions) == pytest.approx(200 * weight / sum(weights), abs=len(weights) / 2)


@pytest.mark.parametrize("algo", ["grpo", "dapo", "prime"])
def test_each_source_has_its_own_rewards_and_reaches_the_loss(algo, model_path, tmp_path):
    datasets = {"train_dataset": build_sources(), "eval_dataset": build_sources(start=5, size=6)}
    settings = {"source_weights": {"sums": 3}, "reward_weights": [1, 10], "eval_strategy": "steps", "eval_steps": 1}
    _, (_, step, evaluation) = run_trainer(
        algo, model_path(), tmp_path, REWARDS, trainer_arguments=datasets, prompts_per_step=8, **settings
    )
    assert step["scored/sums"] == 3 * step["scored/words"]
    assert step["trained_groups/sums"] > 0 and step["trained_groups/words"] > 0
    assert step["reward/sums"] == step["accuracy/sums"] == step["rewards/accuracy_reward/sums/mean"]
    assert step["reward/words"] == pytest.approx(10 * step["accuracy/words"])
    assert evaluation["eval_scored/sums"] == evaluation["eval_scored/words"] == 4  # two of each are trained on
    assert evaluation["eval_accuracy"] == (evaluation["eval_accuracy/sums"] + evaluation["eval_accuracy/words"]) / 2
    for record in read_jsonl(tmp_path / "completions.jsonl"):
        assert record.get("extra", {}).get("letters") == (["a"] if record["source"] == "words" else None)


def test_a_mixture_resumes_exactly_and_only_with_its_weights(model_path, tmp_path):
    settings = {"rewards": REWARDS, "max_steps": 4, "shuffle_dataset": True, "prompts_per_step": 3} | EVERY_STEP
    settings |= {"trainer_arguments": {"train_dataset": build_sources(size=4)}, "source_weights": {"words": 0.7}}
    expected, _ = run_trainer("dapo", model_path(), tmp_path / "unbroken", **settings)
    train_until_interrupt("dapo", model_path(), tmp_path / "run", 2, **settings)
    with pytest.raises(InputError, match=r"source_weights\.sums was None and is now 2"):
        run_trainer("dapo", model_path(), tmp_path / "run", **settings | {"source_weights": {"words": 0.7, "sums": 2}})
    resumed, _ = run_trainer("dapo", model_path(), tmp_path / "run", **settings)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))


@pytest.mark.parametrize(
    ("rewards", "dataset", "settings", "message"),
    [
        (REWARDS, build_sources(), {"source_weights": {"sum": 1}}, "source_weights names 'sum'"),
        (REWARDS | {"other": accuracy_reward}, build_sources(), {}, "reward_funcs names 'other'"),
        ({"sums": accuracy_reward}, build_sources(), {}, r"no function for train_dataset\['words'\]"),
        (accuracy_reward, build_sources(), {}, r"needs a column 'answer', but train_dataset\['words'\]"),
        (accuracy_reward, DatasetDict(dict.fromkeys(["train", "test"], build_sources()["sums"])), {}, "select the one"),
    ],
)
def test_invalid_mixtures_are_rejected_before_the_model_loads(rewards, dataset, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer("grpo", "no/model", tmp_path, rewards, {"train_dataset": dataset}, **settings)


@pytest.fixture
def mixture_job(tiny_job, tmp_path):
    (tmp_path / "scorers.py").write_text(REWARD_SOURCE)
    rows = [{"question": f"abc {n}", "answer": n, "level": 3} for n in range(30)]
    (tmp_path / "levels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source_settings = ["path=levels.jsonl", "prompt.system=ab, cd", "reward.accuracy.function=scorers.py:parity"]
    source_settings += ["reward.level.function=scorers.py:by_level", "reward.level.args.scale=2", "eval_size=2"]
    return [
        *tiny_job,
        "data=[arithmetic,countdown]",
        "data.sources.countdown=null",
        "prompt.system=e",
        "reward.accuracy.function=scorers.py:parity",
        "save_every=0",
        *(f"data.sources.levels.{setting}" for setting in source_settings),
    ]


def test_each_source_is_logged_evaluated_and_compared(run, mixture_job, tmp_path, capsys):
    for seed in (0, 1):
        run(*mixture_job, f"seed={seed}", f"output_dir=runs/{seed}")
    lines = read_jsonl(tmp_path / "runs/0/metrics.jsonl")
    assert lines[1]["reward/levels"] == pytest.approx(6 + lines[1]["accuracy/levels"])
    assert (lines[-1]["eval_scored/arithmetic"], lines[-1]["eval_scored/levels"]) == (4, 2)
    records = read_jsonl(tmp_path / "runs/0/completions.jsonl")
    assert {(row["source"], row["prompt"][0]["content"]) for row in records} == {
        ("arithmetic", "e"),
        ("levels", "ab, cd"),
    }
    assert "on arithmetic and levels.jsonl" in render_model_card(RunDirectory(tmp_path / "runs/0"), 2, None)

    run("run=runs/0", "data.eval_size=2", "baseline=false", command=evaluate)
    comparison = compare_runs([tmp_path / "runs"])
    rankings = {ranking.eval_key.name: ranking for ranking in comparison.rankings}
    assert len(comparison.groups) == 1 and not comparison.ranking_errors
    for name, suffix in (("", ""), (": arithmetic", "/arithmetic"), (": levels", "/levels")):
        scores = rankings[f"held out in training{name}"].entries[0].scores
        assert scores[0].mean() == pytest.approx(lines[-1][f"eval_accuracy{suffix}"])
    assert rankings["held_out/levels"].entries[0].mean.value == lines[-1]["eval_accuracy/levels"]
    capsys.readouterr()
    run("runs", command=compare)
    assert "held_out/arithmetic" in capsys.readouterr().out

    with pytest.raises(SystemExit, match=r"reward\.accuracy\.args\.remainder was None and is now 0"):
        run(*mixture_job, "output_dir=runs/0", "data.sources.levels.reward.accuracy.args.remainder=0")


def test_evaluate_scores_each_source_as_training_does(run, tiny_job, tmp_path):
    (tmp_path / "scorers.py").write_text(
        "def is_x(mixture_source, **kwargs):\n    return [float(name == 'x') for name in mixture_source]\n"
    )
    sources = ["data=mixture", "data.sources.x.reward.is_x.function=scorers.py:is_x", "trainer.accuracy_from=is_x"]
    for name in "xy":
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "train.csv").write_text(f"question,answer\n{name} a,111\n{name} b,222\n")
        sources += [f"data.sources.{name}.{setting}" for setting in ("path=data", f"subset={name}", "prompt.system=ab")]
    run(*tiny_job, *sources, "steps=1", "output_dir=run")
    line = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert (line["eval_accuracy/x"], line["eval_accuracy/y"], line["eval_accuracy"]) == (1, 0, 0.5)

    def run_evaluation(directory, *arguments):
        run("run=run", "baseline=false", "num_generations=0", f"output_dir={directory}", *arguments, command=evaluate)
        return {result["name"]: result for result in read_results(tmp_path / directory)}

    results = run_evaluation("all", "data.path=data")
    assert {name: (result["is_accuracy"], result["scores"]["greedy"]) for name, result in results.items()} == {
        "held_out/x": (True, [1]),
        "held_out/y": (True, [0]),
    }
    assert list(run_evaluation("subset", "data.subset=y")) == ["held_out/y"]
    assert run_evaluation("benchmark", "tasks=arithmetic", "data.eval_size=1")["arithmetic"]["system_prompt"] == "ab"
    with pytest.raises(SystemExit, match=r"data\.subset=z matches no source"):
        run_evaluation("unknown", "data.subset=z")


def test_removing_an_unknown_source_fails(run, tiny_job, capsys):
    with pytest.raises(SystemExit):
        run(*tiny_job, "data=[arithmetic,countdown]", "data.sources.countdwn=null")
    assert "'data.sources.countdwn' does not exist" in capsys.readouterr().err


def test_check_shows_each_source(run, mixture_job, capsys):
    run(*mixture_job, "num_generations=8", command=check)
    output = capsys.readouterr().out
    assert "levels: train: 27 problems" in output and "arithmetic: The first prompt" in output


def test_settings_of_the_job_that_the_sources_replace_are_reported(run, tiny_job, capsys):
    rewards = ["reward=[accuracy,format]", "data.sources.arithmetic.reward.accuracy.weight=2"]
    prompts = ["prompt.system=a", *(f"data.sources.{name}.prompt=none" for name in ("arithmetic", "countdown"))]
    sizes = ["data.sources.arithmetic.eval_size=2", "steps=1", "eval_every=0"]
    run(*tiny_job, "data=[arithmetic,countdown]", *rewards, *prompts, *sizes)
    output = capsys.readouterr().out
    assert "arithmetic: Its own rewards replace the job's, so format does not apply." in output
    assert "countdown: Its own rewards" not in output
    assert "prompt.system has no effect, because every source sets its own." in output
    assert "data.eval_size has no effect" not in output


def test_presets_keep_their_own_settings(run, capsys):
    presets = ["data.sources.math.reward=[accuracy,format]", "data.sources.math.prompt=think"]
    run("data=[math,gsm8k]", *presets, "data.sources.math.reward.format.weight=2", "--cfg", "job")
    sources = yaml.safe_load(capsys.readouterr().out)["data"]["sources"]
    assert sources["gsm8k"] == {"name": "gsm8k", "path": "openai/gsm8k"}
    assert sources["math"]["reward"] == {"accuracy": {"weight": 1}, "format": {"weight": 2}}
    assert sources["math"]["drop_unusable"] and "<think>" in sources["math"]["prompt"]["system"]


def test_an_experiment_file_defines_a_mixture(run, tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    defaults = "[/data@data.sources.easy: gsm8k, /data@data.sources.hard: math, override /data: mixture]"
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\ndefaults: {defaults}")
    run("--config-dir=.", "experiment=mine", "--cfg", "job")
    data = yaml.safe_load(capsys.readouterr().out)["data"]
    assert (data["name"], data["sources"]["easy"]["name"], data["sources"]["hard"]["name"]) == (
        "mixture",
        "gsm8k",
        "math",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data=mixture", "has no sources"),
        ("data.sources.a.path=a.csv", "has no effect with data=gsm8k"),
        ("data=[arithmetic,arithmetic]", "repeats a preset"),
        ("data=[arithmetic,countdown] data.path=a.csv", r"set data\.sources\.NAME\.path"),
        ("data=[arithmetic,countdown] data.sources.arithmatic.weight=2", "Did you mean 'arithmetic'"),
        ("data=[arithmetic,countdown] data.sources.countdown.weight=0", "greater than 0"),
        ("data=[arithmetic,countdown] data.sources.countdown.wieght=2", "Unknown setting"),
        ("data=[arithmetic,countdown] data.sources.countdown.reward=formt", "Did you mean 'format'"),
        ("data=mixture data.sources.a.path=a.csv", "In the source a, .* does not exist"),
        ("data=mixture data.sources.a.path=a.csv data.sources.a.reward=format reward=length", "reward has no effect"),
        ("--config-dir=. experiment=listed", "keeps only the last"),
        ("reward.accuracy.args.scale=2", r"has no effect without reward\.accuracy\.function"),
        (
            "reward.odd.function=scorers.py:parity reward.odd.args.remaindr=2",
            r"own parameters are \['answer', 'remainder'\]",
        ),
    ],
)
def test_invalid_settings_are_rejected(run, tiny_job, tmp_path, arguments, message):
    (tmp_path / "scorers.py").write_text(REWARD_SOURCE)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/listed.yaml").write_text("# @package _global_\ndefaults: [override /data: [gsm8k, math]]")
    with pytest.raises(SystemExit, match=message):
        run(*tiny_job, *arguments.split())
