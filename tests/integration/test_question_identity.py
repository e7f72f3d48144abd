"""A question is scored once, and never as held out by a model that trained on it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM

from grpo_ext import evaluate
from grpo_ext.data.identity import compute_question_ids
from grpo_ext.report.card import render_model_card
from grpo_ext.report.comparison import compare_runs
from grpo_ext.report.tables import format_ranking_title
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.evaluations import read_problems, read_results, write_evaluation
from helpers.run_directories import write_sweep
from helpers.tiny import build_tiny_dataset, make_trainer


def build_table(numbers):
    return pd.DataFrame({"question": [f"{n}+1=" for n in numbers], "answer": [str(n + 1) for n in numbers]})


def write_questions(path, numbers):
    Path(path).parent.mkdir(exist_ok=True)
    build_table(numbers).to_csv(path, index=False)


def read_held_out_numbers(run_directory):
    """Return the first operand of each question in the run's last evaluation."""
    run = RunDirectory(run_directory)
    records = [record for record in run.read_head_and_tail_completions() if record["split"] == "held_out"]
    prompts = [record["prompt"] for record in records if record["step"] == run.read_last_step()]
    return sorted(int(prompt[-1]["content"].partition("+")[0]) for prompt in prompts)


@pytest.fixture
def job_arguments(tiny_job):
    return [*tiny_job, "steps=1", "data.eval_size=16", "prompt.system=null"]


@pytest.fixture
def evaluate_numbers(run):
    """Return a function that runs `evaluate`, and returns the first operand of each question that it scores."""

    def evaluate_numbers(*arguments):
        shutil.rmtree("scores", ignore_errors=True)
        run(*arguments, "baseline=false", "output_dir=scores", "max_completion_length=2", command=evaluate)
        [directory] = Path("scores").iterdir()
        return sorted(int(problem["answer"]) - 1 for problem in read_problems(directory))

    return evaluate_numbers


def test_a_repeated_question_is_scored_once(run, job_arguments, evaluate_numbers):
    write_questions("repeated.csv", [*range(50)] * 20)
    run(*job_arguments, "data.path=repeated.csv", "output_dir=run")
    numbers = read_held_out_numbers("run")
    assert len(numbers) == len(set(numbers)) == 5
    assert evaluate_numbers("run=run") == numbers


def test_runs_are_ranked_on_the_test_questions_that_neither_trained_on(run, job_arguments, tmp_path):
    for name, numbers in (("a", range(12)), ("b", range(16, 30))):
        write_questions(f"{name}_data/train.csv", numbers)
        write_questions(f"{name}_data/test.csv", range(10, 20))
        run(*job_arguments, f"data.path={name}_data", f"output_dir=sweep/{name}")
    assert read_held_out_numbers("sweep/a") == [*range(12, 20)]
    assert RunDirectory("sweep/a").read_metrics()[-1]["eval_problems"] == 8
    [ranking] = compare_runs([tmp_path / "sweep"]).rankings
    assert format_ranking_title(ranking) == "held out in training: accuracy, 4 problems (6 more excluded as trained on)"


def test_a_benchmark_excludes_and_counts_the_questions_of_hub_training_data(
    run, job_arguments, evaluate_numbers, monkeypatch
):
    splits = {"train": range(8), "test": range(5, 12)}
    hub_dataset = DatasetDict({name: Dataset.from_pandas(build_table(numbers)) for name, numbers in splits.items()})
    monkeypatch.setattr("datasets.load_dataset", lambda name, subset: hub_dataset)
    run(*job_arguments, "data.path=someone/sums", "output_dir=run")
    assert evaluate_numbers("run=run", "tasks=gsm8k", "protocol=lighteval") == [8, 9, 10, 11]
    run("run=run", "tasks=gsm8k", command=evaluate)
    assert [result["problems"] for result in read_results(Path("run/evaluations"))] == [4, 4]
    card_lines = render_model_card(RunDirectory("run"), 1, None).splitlines()
    assert any("gsm8k" in line and "4 (3 more excluded as trained on)" in line for line in card_lines)


def test_questions_stay_excluded_after_a_data_edit_and_in_a_second_stage(run, job_arguments, evaluate_numbers):
    write_questions("data/train.csv", range(4))
    write_questions("data/test.csv", range(20, 22))
    run(*job_arguments, "data.path=data", "output_dir=first")
    write_questions("data/train.csv", range(4, 8))
    write_questions("data/test.csv", range(14))
    run(*job_arguments, "data.path=data", "output_dir=first", "steps=2", "trainer.resume_from_checkpoint=true")
    assert read_held_out_numbers("first") == [*range(8, 14)]

    write_questions("data/train.csv", range(8, 10))
    assert evaluate_numbers("run=first", "data.path=data/test.csv") == [*range(8, 14)]
    run(*job_arguments, "data.path=data", "output_dir=second", "model.name=first/model")
    assert read_held_out_numbers("second") == [*range(10, 14)]
    assert evaluate_numbers("model.name=second/model", "data.path=data/test.csv") == [*range(10, 14)]


def test_runs_from_python_exclude_their_own_and_their_models_questions(model_path, tmp_path, evaluate_numbers):
    def build_dataset(numbers):
        return Dataset.from_pandas(build_table(numbers).rename(columns={"question": "prompt"}))

    def reward(data_row, **kwargs):
        return [float(row) for row in data_row]

    model = AutoModelForCausalLM.from_pretrained(model_path())
    for name, numbers, expected_rows in (("first", range(4), [5, 6, 7, 8]), ("second", range(4, 6), [7, 8])):
        datasets = {"train_dataset": build_dataset(numbers), "eval_dataset": build_dataset([*range(8), 7])}
        make_trainer("grpo", model, tmp_path / name, reward, datasets, eval_strategy="steps", eval_steps=1).train()
        assert RunDirectory(tmp_path / name).read_scores()[-1]["scores"] == expected_rows
    write_questions("all.csv", range(8))
    assert evaluate_numbers("run=second", "data.path=all.csv") == [6, 7]


def test_an_evaluation_on_only_training_questions_is_not_labeled_held_out(model_path, tmp_path):
    settings = {"trainer_arguments": {"eval_dataset": build_tiny_dataset(3)}, "eval_strategy": "steps", "eval_steps": 1}
    make_trainer("grpo", model_path(), tmp_path, **settings).train()
    [ranking] = compare_runs([tmp_path]).rankings
    assert (ranking.eval_key.name, ranking.problem_count) == ("training questions (not held out)", 3)


def test_a_run_of_split_version_1_resumes_on_its_split_and_excludes_leaked_questions(run, job_arguments, monkeypatch):
    questions = [f"{n}+1=" for n in range(60)] + [f"{n} +1=" for n in range(30)]
    pd.DataFrame({"question": questions, "answer": "1"}).to_csv("variants.csv", index=False)
    job_arguments += ["data.path=variants.csv", "output_dir=run"]
    with monkeypatch.context() as patch:
        patch.setattr("grpo_ext.launch.job.get_split_version", lambda config: 1)
        run(*job_arguments)
    directory = RunDirectory("run")
    config = directory.read_config()
    del config["split_version"], config["resolved"]["reward_history"]
    directory.config_path.write_text(yaml.safe_dump(config))
    (directory.path / "trained_questions.bin").unlink()
    run(*job_arguments, "steps=2", "trainer.resume_from_checkpoint=true")
    assert directory.read_config()["held_out_split"] == config["held_out_split"]
    assert json.loads(directory.scores_path.read_text().splitlines()[-1])["excluded"]


def test_stored_scores_of_repeated_rows_are_not_ranked(tmp_path):
    write_sweep(tmp_path, {"grpo": 0, "ppo": 1}, seeds=2)
    for directory in tmp_path.iterdir():
        RunDirectory(directory).add_completions([{"step": 4, "split": "held_out", "prompt": "1+1="}] * 15)
    comparison = compare_runs([tmp_path])
    assert not comparison.rankings
    assert "count the same questions several times" in comparison.ranking_errors[0]
    problems = [{"prompt": prompt} for prompt in "aab"]
    write_evaluation(tmp_path / "stored" / "task", {"time": "", "scores": {"greedy": [1, 1, 0]}}, problems)
    assert read_results(tmp_path / "stored")[0]["scores"]["greedy"] == [1, None, 0]


def test_spacing_between_digits_separates_questions():
    assert len(set(compute_question_ids(["1 1/2 + 2", "11/2 + 2", "1  1/2+2"]))) == 2


def test_a_context_that_changes_the_answer_separates_questions(run, job_arguments, model_path, tmp_path):
    def make_row(number, role):
        context, question = {"role": role, "content": f"{number}+3"}, {"role": "user", "content": f"{number % 2}=?"}
        return {"prompt": [context, question] if role == "system" else [question, context], "answer": str(number + 3)}

    Path("rows.jsonl").write_text("".join(json.dumps(make_row(number, "system")) + "\n" for number in range(100)))
    run(*job_arguments, "data.path=rows.jsonl", "output_dir=run")
    assert RunDirectory("run").read_metrics()[-1]["eval_problems"] == 10

    rows = Dataset.from_list([make_row(number, "assistant") for number in range(12)])
    datasets = {"train_dataset": rows.select(range(6)), "eval_dataset": rows.select(range(4, 12))}
    make_trainer("grpo", model_path(), tmp_path / "python", trainer_arguments=datasets, eval_on_start=True).train()
    assert RunDirectory(tmp_path / "python").read_scores()[-1]["excluded"] == [0, 1]


def test_trained_questions_are_excluded_despite_added_instructions_and_a_copied_model(
    model_path, tmp_path, evaluate_numbers
):
    table = build_table(range(4))
    prompts = Dataset.from_dict({"prompt": [f"add: {text}\nbe a dab" for text in table["question"]]})
    trainer = make_trainer(
        "grpo", model_path(), tmp_path / "run", lambda prompts, **_: [0.0] * len(prompts), {"train_dataset": prompts}
    )
    trainer.train()
    trainer.save_model("final")
    write_questions("all.csv", range(6))
    assert evaluate_numbers("model.name=final", "data.path=all.csv") == [4, 5]
