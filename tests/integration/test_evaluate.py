"""Tests of `python -m grpo_ext.evaluate`, which run lighteval's real pipeline on tiny models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo_ext import compare, evaluate
from grpo_ext.config.groups import read_built_in_config
from grpo_ext.data.arithmetic import arithmetic
from grpo_ext.evals.lighteval_adapter import LightevalTaskAdapter
from grpo_ext.evals.tasks import TASKS
from grpo_ext.evaluation.config import EvalConfig
from grpo_ext.evaluation.model import EvaluatedModel
from grpo_ext.report.comparison import compare_runs
from grpo_ext.rewards import accuracy_reward
from grpo_ext.rollout import LocalSampler
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.evaluations import read_problems, read_results
from helpers.tiny import build_model, build_tokenizer, read_jsonl, run_trainer

GPQA_ROW = {
    "Question": "Which?",
    "Correct Answer": "right ",
    **{f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)},
}
BENCHMARK_ROWS = {  # for each benchmark, a row with the columns of its Hub dataset, and its correct answer
    "gsm8k": ({"question": "1+2?", "answer": "Add.\n#### 3"}, "3"),
    "math500": ({"problem": "Half?", "solution": "So $\\boxed{\\frac12}$.", "answer": "\\frac12", "level": 1}, "0.5"),
    "aime24": ({"id": 1, "problem": "5*5?", "solution": "\\boxed{025}", "answer": "025", "year": "2024"}, "25"),
    "aime25": ({"id": 1, "problem": "7*10?", "answer": 70, "solution": "70"}, "70"),
    "amc23": ({"id": 1, "answer": "27", "question": "3^3?", "url": "x"}, "27"),
    "minerva": ({"question": "Mass?", "answer": "4.5e33"}, "4.5 \\times 10^{33}"),
    "olympiadbench": ({"question": "Roots?", "solution": ["x"], "final_answer": ["$1$,$\\frac{1}{2}$"]}, "0.5, 1"),
    "gpqa": (GPQA_ROW, None),
}


@pytest.fixture
def run_evaluate(run):
    return lambda *arguments: run(*arguments, command=evaluate)


@pytest.fixture
def benchmark_data(tmp_path):
    (tmp_path / "data").mkdir()
    for task, (row, _) in BENCHMARK_ROWS.items():
        (tmp_path / "data" / f"{task}.jsonl").write_text(json.dumps(row))
    return "data.path=data"


@pytest.fixture
def job_overrides(tiny_job, odd_reward):
    return [*tiny_job, odd_reward, "data=arithmetic", "data.eval_size=20", "learning_rate=1e-2", "prompt.system=abc"]


def read_stored_problems(directory, pattern="*"):
    """Return the problems of each evaluation in `directory` whose name matches `pattern`."""
    return [read_problems(path) for path in sorted(Path(directory).glob(pattern))]


def get_completion_texts(problems):
    return [completion["text"] for problem in problems for completion in problem["completions"]]


@pytest.mark.parametrize("peft", ["none", "lora", "qlora"])
def test_evaluation_reproduces_training_scores_from_any_working_directory(
    peft, run, run_evaluate, job_overrides, tmp_path, monkeypatch
):
    build_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "wide")
    build_tokenizer().save_pretrained(tmp_path / "wide")
    run(*job_overrides, "model.name=wide", f"peft={peft}", "output_dir=run")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    run_evaluate("run=../run", "data.eval_size=20")
    directory = RunDirectory(tmp_path / "run")
    results = {result["step"]: result for result in read_results(directory.evaluations_path)}
    assert results.keys() == {0, 2}
    for line in directory.read_scores():
        result = results[line["step"]]
        assert (result["scores"]["greedy"], result["problems_digest"]) == (line["scores"], line["problems"])
        assert (result["judge"], result["system_prompt"], result["max_tokens"]) == ("odd.py:odd", "abc", 6)
        records = [record for record in read_jsonl(directory.completions_path) if record["split"] == "held_out"]
        [problems] = read_stored_problems(directory.evaluations_path, f"*-step{line['step']}")
        assert get_completion_texts(problems)[:16] == [
            record["completion"] for record in records if record["step"] == line["step"]
        ]
    assert "held_out: greedy, 20 problems" in directory.report_path.read_text()
    assert not list(Path().iterdir())


def test_scores_match_the_training_verifier_and_determine_the_metrics(run_evaluate, model_path, tmp_path):
    (tmp_path / "mine.csv").write_text("q,a\n" + "".join(f"{n}+{n}=,{n % 10}\n" for n in range(60)))
    columns = ["data.path=mine.csv", "data.question_column=q", "data.answer_column=a", "prompt.system=null"]
    run_evaluate(
        f"model.name={model_path()}", *columns, "num_generations=16", "max_completion_length=8", "output_dir=out"
    )
    [result], [problems] = read_results(tmp_path / "out"), read_stored_problems("out")
    for problem in problems:
        completions = problem["completions"]
        truncated = [completion["truncated"] for completion in completions]
        rewards = accuracy_reward(get_completion_texts([problem]), [problem["answer"]] * 17, truncated)
        assert [completion["score"] for completion in completions] == rewards
        assert [problem[name] for name in ("greedy", "avg", "pass")] == [
            rewards[0],
            sum(rewards[1:]) / 16,
            max(rewards[1:]),
        ]
    assert 0 < result["metrics"]["avg"]["low"] < result["metrics"]["avg"]["value"] < result["metrics"]["pass"]["value"]
    assert result["metrics"]["maj"]["value"] == pytest.approx(sum(problem["maj"] for problem in problems) / 60)
    truncated = [completion["truncated"] for problem in problems for completion in problem["completions"]]
    assert 0 < result["truncated"] == pytest.approx(sum(truncated) / len(truncated))
    assert (result["name"], result["problems"]) == ("mine", 60)


def test_saved_completions_are_rescored_and_never_reused_for_new_weights(
    run_evaluate, model_path, odd_reward, tmp_path, capsys
):
    shutil.copytree(model_path(), tmp_path / "m")
    command = ["model.name=m", "tasks=arithmetic", "data.eval_size=20", "max_completion_length=6", "output_dir=out"]
    command += ["prompt.system=null", odd_reward]
    run_evaluate(*command)
    [first] = read_stored_problems("out")
    (tmp_path / "odd.py").write_text("async def odd(completions, **kwargs):\n    return [2] * len(completions)\n")
    for name in [name for name in sys.modules if name.startswith("grpo_ext_user")]:
        del sys.modules[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(LocalSampler, "sample")
        run_evaluate(*command)
    [rescored] = read_stored_problems("out")
    assert get_completion_texts(rescored) == get_completion_texts(first)
    assert {problem["greedy"] for problem in rescored} == {1}

    weights = load_file(tmp_path / "m" / "model.safetensors")
    save_file({name: torch.flip(weight, [0]) for name, weight in weights.items()}, tmp_path / "m" / "model.safetensors")
    capsys.readouterr()
    run_evaluate(*command)
    assert "stored" not in capsys.readouterr().out
    assert len({tuple(get_completion_texts(problems)) for problems in read_stored_problems("out")}) == 2


def test_every_task_reads_a_local_copy_and_accepts_its_reference_answer(run_evaluate, model_path, benchmark_data):
    tasks = f"tasks=[{','.join(TASKS)}]"
    run_evaluate(
        f"model.name={model_path()}",
        tasks,
        benchmark_data,
        "data.eval_size=2",
        "max_completion_length=2",
        "output_dir=o",
    )
    assert {result["name"] for result in read_results(Path("o"))} == set(TASKS)
    for task, (_, reference) in BENCHMARK_ROWS.items():
        [[problem]] = read_stored_problems("o", f"{task}-*")
        reference = reference or problem["prompt"][-1]["content"].partition(") right")[0][-1]
        assert accuracy_reward([f"\\boxed{{{reference}}}", "\\boxed{9}"], [problem["answer"]] * 2) == [1, 0]
        assert len(problem["completions"]) == 1 + TASKS[task].num_generations
        assert problem["prompt"][0]["content"] == read_built_in_config("prompt/boxed.yaml")["system"]


def test_lighteval_protocol_uses_and_labels_its_own_prompts_and_metrics(run_evaluate, model_path, benchmark_data):
    lighteval_names = [name for name, task in TASKS.items() if task.lighteval_task]
    options = ["protocol=lighteval", "max_completion_length=2", "num_generations=2", "output_dir=o", benchmark_data]
    run_evaluate(f"model.name={model_path()}", f"tasks=[{','.join(lighteval_names)}]", *options)
    assert {result["name"] for result in read_results(Path("o"))} == {
        f"{name} (lighteval's prompt and metric)" for name in lighteval_names
    }
    assert read_stored_problems("o", "gsm8k-*")[0][0]["prompt"] == [
        {"role": "user", "content": "Question: 1+2?\nAnswer:"}
    ]
    for name in lighteval_names:
        task, (row, reference) = LightevalTaskAdapter(*TASKS[name].lighteval_task), BENCHMARK_ROWS[name]
        assert (task._task.hf_repo, task._task.evaluation_splits) == (TASKS[name].hub_id, (TASKS[name].split,))
        [example] = task.build_examples([{key: str(value) for key, value in row.items()}], None)
        completions = [f"The final answer is {reference or example['answer']}", "The final answer is 9"]
        assert task.compute_rewards(completions, [example["answer"]] * 2, [example["choices"]] * 2) == [1, 0]


def test_sweep_is_evaluated_with_one_baseline_and_then_compared(
    run, run_evaluate, job_overrides, benchmark_data, tmp_path, capsys
):
    for name, algo, seed in [("0", "grpo", 0), ("1", "grpo", 1), ("2", "gpg", 0), ("3", "gpg", 1), ("4", "gpg", 2)]:
        run(*job_overrides, f"algo={algo}", f"seed={seed}", f"output_dir=sweep/{name}", "eval_every=0", "save_every=1")
    for name in ("model", "checkpoint-1", "checkpoint-2"):
        shutil.rmtree(tmp_path / "sweep" / "4" / name)
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"(?s)1 of 6 jobs failed.*sweep/4 has no model"):
        run_evaluate("run=sweep", "data.eval_size=10", "num_generations=4")
    assert capsys.readouterr().out.count("(untrained)") == 1
    assert "held_out,avg@4,10," in (tmp_path / "sweep" / "comparison.csv").read_text()
    run_evaluate(
        "run=sweep/0/checkpoint-1", "data.eval_size=11", "baseline=false"
    )  # not the final model, so it is not ranked
    run("sweep", "--metric", "pass", command=compare)
    assert "held_out,pass@4,10," in (tmp_path / "sweep" / "comparison.csv").read_text()

    (tmp_path / "sweep" / "0" / "report.html").write_text("mine")
    with pytest.raises(SystemExit, match="1 of 6 jobs failed"):
        run_evaluate("run=sweep", "data.eval_size=12", "max_completion_length=3")
    table = (tmp_path / "sweep" / "comparison.csv").read_text()
    assert table.index("held_out with max_completion_length=3,greedy,12,") < table.index("held_out,avg@4,10,")
    assert (tmp_path / "sweep" / "0" / "report.html").read_text() == "mine"

    for directory, size in (("0", 3), ("2", 4)):
        run_evaluate(f"run=sweep/{directory}", "tasks=countdown", f"data.eval_size={size}", "baseline=false")
    capsys.readouterr()
    run("sweep", command=compare)
    assert "countdown: not ranked, because the runs were scored on different problems" in capsys.readouterr().out


def test_evaluating_on_the_training_file_scores_only_its_held_out_rows(run, run_evaluate, tiny_job, tmp_path):
    (tmp_path / "d").mkdir()
    file = tmp_path / "d" / "train.csv"
    file.write_text("question,answer\n" + "".join(f"{n}+1=,{n + 1}\n" for n in range(50)))
    run(*tiny_job, "data.path=d/train.csv", "data.eval_size=null", "output_dir=a")
    run(*tiny_job, "data.path=d", "data.validation=true", "output_dir=b")
    run(*tiny_job, "data.path=d", "eval_every=0", "output_dir=c")
    shutil.copy(file, "copy.csv")
    for name, path in (("a", "./d/train.csv"), ("a", "copy.csv"), ("b", "d/train.csv"), ("b", "d")):
        run_evaluate(f"run={name}", f"data.path={path}", "baseline=false")
        [result] = read_results(Path(name, "evaluations"))
        assert (result["name"], result["problems_digest"]) == (
            "held_out",
            RunDirectory("a").read_scores()[0]["problems"],
        )
    with pytest.raises(SystemExit, match="trained on all of"):
        run_evaluate("run=c")
    with pytest.raises(SystemExit, match=r"(?s)1 of 2 jobs failed.*c/model: With eval_every=0"):
        run_evaluate("run=[c,a]", "baseline=false", "output_dir=both")
    assert [result["model"] for result in read_results(Path("both"))] == ["a/model"]
    file.write_text(file.read_text().replace("+", " + "))
    with pytest.raises(SystemExit, match="have changed since the run"):
        run_evaluate("run=a")


@pytest.mark.parametrize("overrides", ["data.path=d/train.csv", "data.path=d/train.csv eval_every=0", "data.path=d"])
def test_training_questions_are_excluded_from_any_other_file(overrides, run, run_evaluate, tiny_job, tmp_path, capsys):
    def write_questions(name, numbers):
        Path(name).write_text("question,answer\n" + "".join(f"{n}+1=,{n + 1}\n" for n in numbers))

    (tmp_path / "d").mkdir()
    write_questions("d/train.csv", range(50))
    write_questions("d/test.csv", range(50, 55))
    run(*tiny_job, *overrides.split(), "data.eval_size=null", "output_dir=run")
    held_out_count = 5 if overrides == "data.path=d/train.csv" else 0
    write_questions("edited.csv", range(80))
    run_evaluate("run=run", "data.path=edited.csv", "baseline=false")
    assert f"{50 - held_out_count} of the 80 questions of edited are excluded" in capsys.readouterr().out
    [result] = read_results(Path("run/evaluations"))
    assert (result["name"], result["problems"]) == ("edited", 30 + held_out_count)
    if not held_out_count:
        write_questions("copy.csv", range(50))
        with pytest.raises(SystemExit, match=r"trained on every question of copy\.csv"):
            run_evaluate("run=run", "data.path=copy.csv")
    (tmp_path / "other").mkdir()
    write_questions("other/train.csv", range(100, 110))
    write_questions("other/test.csv", range(80))
    Path("d/test.csv").write_bytes(b"\xff")
    run_evaluate("run=run", "tasks=[held_out]", "data.path=other", "baseline=false")
    assert f"{50 - held_out_count} of the 80 questions of held_out are excluded" in capsys.readouterr().out
    Path("d/train.csv").unlink()
    run_evaluate("run=run", "data.path=edited.csv", "baseline=false")
    assert (
        f"{30 + held_out_count} problems ({50 - held_out_count} more excluded as trained on)" in capsys.readouterr().out
    )


def test_generated_training_questions_are_excluded(run, run_evaluate, tiny_job, capsys):
    run(*tiny_job, "data=arithmetic", "output_dir=run")
    pd.concat([split.head(7) for split in arithmetic()]).to_csv("mixed.csv", index=False)
    run_evaluate("run=run", "data.path=mixed.csv", "baseline=false")
    assert "7 of the 14 questions of mixed are excluded" in capsys.readouterr().out


def test_deleted_training_directory_is_not_treated_as_a_hub_id(run, run_evaluate, tiny_job, capsys):
    Path("my/sums").mkdir(parents=True)
    for name in ("my/sums/train.csv", "my/sums/test.csv", "copy.csv"):
        arithmetic()[0].head(7).to_csv(name, index=False)
    run(*tiny_job, "data.path=my/sums", "output_dir=run")
    shutil.rmtree("my")
    Path("run/trained_questions.bin").unlink()
    run_evaluate("run=run", "data.path=copy.csv", "baseline=false")
    assert "cannot be excluded: data.path=my/sums no longer exists" in capsys.readouterr().out


def test_completions_sampled_at_different_temperatures_are_not_ranked(
    run, run_evaluate, job_overrides, tmp_path, capsys
):
    for temperature in (0.5, 1.5):
        run(*job_overrides, "steps=1", f"trainer.temperature={temperature}", f"output_dir=sweep/{temperature}")
    run_evaluate("run=sweep", "data.eval_size=5", "num_generations=2", "baseline=false")
    assert "sampled with different settings" in " ".join(capsys.readouterr().out.split())
    table = tmp_path / "sweep" / "comparison.csv"
    assert "held_out,greedy,5," in table.read_text()
    assert "avg@2" not in table.read_text()
    run_evaluate("run=sweep", "data.eval_size=5", "num_generations=2", "baseline=false", "temperature=1")
    assert "avg@2" in table.read_text()


def test_lighteval_protocol_prompts_a_trained_base_model_like_its_baseline(run, job_overrides, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens(["User"])
    tokenizer.save_pretrained(tmp_path / "base")
    build_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    run(*job_overrides, "steps=1", "model.name=base", "output_dir=run")
    values = read_built_in_config("evaluate.yaml") | {
        "run": "run",
        "protocol": "lighteval",
        "rollout": {"name": "local"},
    }
    settings = EvalConfig.model_validate(
        {key: value for key, value in values.items() if key in EvalConfig.model_fields}
    )
    trained_model, untrained_model = (EvaluatedModel(source, settings) for source in settings.find_model_sources())
    prompts = [[{"role": "user", "content": "1+1="}]]
    assert (
        trained_model.tokenize_prompts(prompts)
        == untrained_model.tokenize_prompts(prompts)
        == build_tokenizer()(["1+1="])["input_ids"]
    )
    user_token_id = tokenizer.convert_tokens_to_ids("User")
    own_protocol_model = EvaluatedModel(
        settings.find_model_sources()[0], settings.model_copy(update={"protocol": "own"})
    )
    assert user_token_id in own_protocol_model.stop_ids
    assert user_token_id not in trained_model.stop_ids + untrained_model.stop_ids


def test_edited_reward_changes_the_run_group_and_edited_reference_changes_the_problems(
    run, tiny_job, odd_reward, tmp_path
):
    def train_run(name, reference, shaping_reward):
        (tmp_path / "q.csv").write_text("question,reference\n" + "".join(f"{n}+1=,{reference}\n" for n in range(20)))
        (tmp_path / "s.py").write_text(
            f"def f(completions, **kwargs):\n    return [{shaping_reward}] * len(completions)\n"
        )
        for module in [module for module in sys.modules if module.startswith("grpo_ext_user")]:
            del sys.modules[module]
        run(*tiny_job, "steps=1", odd_reward, "reward.s.function=s.py:f", "data.path=q.csv", f"output_dir={name}")
        return Path(name)

    first, second, third = train_run("a", "x", 0), train_run("b", "x", 0.5), train_run("c", "y", 0)
    assert len(compare_runs([first, second]).rankings[0].entries) == 2
    assert "on different problems" in compare_runs([first, third]).ranking_errors[0]


def test_python_api_run_keeps_its_plain_prompts_and_stop_tokens(run_evaluate, model_path, tmp_path):
    trainer, _ = run_trainer("gpg", model_path(), tmp_path / "run")
    (tmp_path / "mine.csv").write_text("question,answer\n=,1\n")
    run_evaluate("run=run/model", "data.path=mine.csv", "baseline=false")
    [result] = read_results(tmp_path / "run" / "evaluations")
    assert (result["stop_ids"], result["max_tokens"], result["system_prompt"]) == (trainer.eos_token_ids, 12, None)
    greedy = trainer.model.generate(**build_tokenizer()("=", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert read_stored_problems("run/evaluations")[0][0]["completions"][0]["ids"] == greedy[0, 1:].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Select the model to evaluate"),
        ("run=x MODEL", "Select the model to evaluate"),
        ("run=nowhere", "is not a directory"),
        ("run=data", "is not a run, sweep, checkpoint or model"),
        ("model=org/name", "set model.name"),
        ("MODEL tasks=[gsm8k,math50]", "Did you mean 'math500'"),
        ("MODEL task=gsm8k", "Did you mean 'tasks'"),
        ("MODEL data=gsm8k", r"tasks=\[...\]"),
        ("MODEL data.pth=x", "Did you mean 'data.path'"),
        ("MODEL data.path=nowhere.csv", "does not exist"),
        ("MODEL tasks=[gsm8k,amc23] data.path=data/gsm8k.jsonl", "a directory with an entry for each"),
        ("MODEL tasks=held_out", "no held-out problems"),
        ("MODEL tasks=amc23 protocol=lighteval", "supports only gsm8k"),
        ("MODEL tasks=math500 protocol=lighteval data.path=data/amc23.jsonl", "needs the column 'problem'"),
        ("MODEL tasks=arithmetic max_completion_length=8 temperature=0.6", "set num_generations"),
        ("MODEL tasks=arithmetic max_completion_length=8 greedy=false", "set num_generations"),
        ("MODEL tasks=arithmetic max_completion_length=500", "a prompt of over 12 tokens"),
        ("MODEL tasks=arithmetic rollout=vllm", "vLLM is not installed"),
        ("MODEL tasks=arithmetic rollout=vllm_server", "cannot verify the weights"),
        ("MODEL tasks=arithmetic vllm.tensor_parallel_size=2", "no effect without rollout=vllm"),
    ],
)
def test_invalid_settings_are_rejected_before_any_weights_load(
    arguments, message, run_evaluate, model_path, benchmark_data, tmp_path
):
    shutil.copytree(model_path(), tmp_path / "m")
    (tmp_path / "m" / "model.safetensors").write_bytes(b"")
    with pytest.raises(SystemExit, match=message):
        run_evaluate(*arguments.replace("MODEL", "model.name=m").split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "m"]


def test_help_lists_every_task_and_does_not_import_pytorch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "grpo_ext.evaluate", "--help"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ", ".join(TASKS) in result.stdout
    assert "torch" not in result.stderr
