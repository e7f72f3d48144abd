"""`python -m grpo_ext.train`, run in this process."""

import json
import subprocess
import sys

import pytest
import yaml
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM

from grpo_ext.config.groups import list_config_groups
from grpo_ext.config.schema import parse_train_config
from grpo_ext.launch.trainer_config import build_trainer_config
from grpo_ext.trainers import TRAINERS
from helpers.tiny import read_jsonl


@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group, names in list_config_groups().items() for name in names]
)
def test_every_built_in_choice_composes_into_a_valid_config(choice):
    sources = ["+data.sources.mine.path=mine.csv"] if choice == "data=mixture" else []
    with initialize_config_module("grpo_ext.conf"):
        settings = parse_train_config(
            OmegaConf.to_container(compose("train", [choice, *sources, "output_dir=run"]), resolve=True)
        )
    assert isinstance(build_trainer_config(settings), TRAINERS[settings.algo.name].config_class)


def test_no_algorithm_changes_the_prompt_rewards_or_sizes():
    assert set(list_config_groups()["algo"]) == set(TRAINERS)
    with initialize_config_module("grpo_ext.conf"):
        configs = [OmegaConf.to_container(compose("train", [f"algo={algo}"])) | {"algo": None} for algo in TRAINERS]
    assert all(config == configs[0] for config in configs)


def test_overrides_take_precedence_over_an_experiment_and_reach_the_trainer(run, tiny_job, tmp_path, capsys):
    run(
        "experiment=quickstart",
        "algo=dapo",
        "algo.max_rounds=2",
        "algo.updates_per_step=3",
        "trainer.temperature=0.8",
        "reward.accuracy.weight=2",
        "output_dir=run",
        *tiny_job,
    )
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    args = config["resolved"]["args"]
    assert (config["algo"]["name"], config["data"]["name"], config["steps"]) == ("dapo", "arithmetic", 2)
    assert (args["max_rounds"], args["updates_per_step"], args["temperature"]) == (2, 3, 0.8)
    assert (args["learning_rate"], args["max_completion_length"], args["reward_weights"]) == (2e-5, 6, [2.0])
    assert [line["step"] for line in read_jsonl(tmp_path / "run" / "metrics.jsonl")] == [0, 1, 2, 2]
    assert read_jsonl(tmp_path / "run" / "completions.jsonl")[0]["prompt"][0]["content"] == config["prompt"]["system"]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    output = capsys.readouterr()
    assert "held out, step 0: reward" in output.out
    assert all(word in output.err for word in ("step 2/2", "left", "reward", "accuracy", "truncated"))


def test_gsm8k_from_local_files_into_a_default_directory(run, tiny_job, tmp_path):
    (tmp_path / "gsm8k").mkdir()
    for split, numbers in (("train", range(6)), ("test", range(6, 9))):
        rows = [json.dumps({"question": f"{n}+1?", "answer": f"Add one.\n#### {n + 1}"}) for n in numbers]
        (tmp_path / "gsm8k" / f"{split}.jsonl").write_text("\n".join(rows))
    run("algo=gpg", "data=gsm8k", "data.path=gsm8k", *tiny_job)
    [directory] = tmp_path.glob("outputs/*/*")
    assert {"config.yaml", "metrics.jsonl", "completions.jsonl", "model", "checkpoint-2"} <= {
        path.name for path in directory.iterdir()
    }
    assert read_jsonl(directory / "metrics.jsonl")[0]["eval_problems"] == 3


def test_a_sweep_gives_each_job_its_directory(run, tiny_job, tmp_path):
    run("-m", "algo=grpo,dr_grpo", "data=arithmetic", "eval_every=0", "save_every=0", "output_dir=sweep", *tiny_job)
    for job, algo in enumerate(("grpo", "dr_grpo")):
        directory = tmp_path / "sweep" / str(job)
        assert yaml.safe_load((directory / "config.yaml").read_text())["algo"]["name"] == algo
        assert [line["step"] for line in read_jsonl(directory / "metrics.jsonl")] == [1, 2]
        assert not list(directory.glob("checkpoint-*"))


def test_for_algo_applies_to_one_algorithm_and_has_lower_precedence_than_algo(run, tiny_job, tmp_path):
    settings = ["for_algo.ppo.lam=0.9", "for_algo.ppo.beta=0.1", "for_algo.ppo.epsilon=0.1", "algo.epsilon=0.3"]
    run("-m", "algo=grpo,ppo", "data=arithmetic", "eval_every=0", "output_dir=sweep", *settings, *tiny_job)
    grpo, ppo = (
        yaml.safe_load(path.read_text())["resolved"]["args"] for path in sorted(tmp_path.glob("*/*/config.yaml"))
    )
    assert (grpo["beta"], ppo["beta"], ppo["lam"], ppo["epsilon"]) == (0.04, 0.1, 0.9, 0.3)


def test_a_finished_run_is_unchanged_unless_it_is_extended(run, tiny_job, tmp_path, capsys):
    job = ["data=arithmetic", "eval_every=0", "output_dir=run", *tiny_job]
    run(*job)
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    run(*job)
    assert "holds this run, finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"and steps was 2 and is now 3.*trainer\.resume_from_checkpoint"):
        run(*job, "steps=3")
    assert original_files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    job.append("trainer.resume_from_checkpoint=true")
    for change, message in {
        "steps=1": "has completed 2 steps already; raise steps=1",
        "learning_rate=0.5": "learning_rate was 1e-06 and is now 0.5",
        "trainer.temperature=0.5": "trainer.temperature was 1.0 and is now 0.5",
        "save_every=7": "save_every was 100 and is now 7",
        "save_every=0": r"save_strategy \(set by save_every\) was 'steps'",
        "algo=gpg": "class was 'GRPOTrainer'",
        "data.eval_size=9": "data.eval_size was 4",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(*job, "steps=3", change)
    run(*job, "steps=3", "trainer.token_budget=99")
    capsys.readouterr()
    run(*job, "steps=3")
    assert "holds this run, finished" in capsys.readouterr().out
    previous_weights = tmp_path / "run" / "model-2" / "model.safetensors"
    assert previous_weights.read_bytes() == original_files[tmp_path / "run" / "model" / "model.safetensors"]
    with pytest.raises(SystemExit, match="continued to checkpoint-3"):
        run(*job, "steps=9", "trainer.resume_from_checkpoint=run/checkpoint-2")
    run(*job, "steps=4", "trainer.resume_from_checkpoint=run/checkpoint-2", "output_dir=branch")
    for directory, steps in (("run", [1, 2, 3]), ("branch", [3, 4])):
        assert [line["step"] for line in read_jsonl(tmp_path / directory / "metrics.jsonl")] == steps


def test_lora_trains_an_adapter_that_loads_and_resumes(run, tiny_job, tmp_path):
    job = ["algo=ppo", "peft=lora", "peft.r=2", "data=arithmetic", "eval_every=0", "output_dir=run", *tiny_job]
    with pytest.raises(SystemExit, match="Did you mean 'v_proj'"):
        run(*job, "peft.target_modules=[q_proj,v_prj]")
    with pytest.raises(SystemExit, match="tied embeddings"):
        run(*job, "trainer.cast_lm_head_to_fp32=true")
    job.append("peft.target_modules=[q_proj,v_proj]")
    run(*job)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model").peft_config["default"]
    assert (config.r, config.target_modules) == (2, {"q_proj", "v_proj"})
    with pytest.raises(SystemExit, match=r"grpo_ext\.export run="):
        run(*job, "model.name=run/model", "peft.r=4", "output_dir=next")
    job += ["steps=3", "trainer.resume_from_checkpoint=true"]
    with pytest.raises(SystemExit, match=r"peft\.r was 2"):
        run(*job, "peft.r=4")
    run(*job)
    assert [line["step"] for line in read_jsonl(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3]


def test_a_hub_token_is_never_written_to_disk(run, tmp_path):
    for secret in ("trainer.hub_token=dummy", "+trainer.model_init_kwargs={token: dummy}"):
        with pytest.raises(SystemExit, match="HF_TOKEN"):
            run("-m", "seed=0,1", secret)
    assert not list(tmp_path.iterdir())


def test_a_system_prompt_needs_no_quoting_for_hydra(run, capsys):
    text = "Think, then say \\boxed{}. Don't (ever) guess."
    run(f"prompt.system={text}", "--cfg", "job")
    assert yaml.safe_load(capsys.readouterr().out)["prompt"]["system"] == text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("learning_rte=1e-5", "Did you mean 'learning_rate'"),
        ("+stpes=3", "Did you mean 'steps'"),
        ("alg=gpg", "Did you mean 'algo'"),
        ("algo=gpq", "Did you mean 'gpg'"),
        ("algo=null", "Unknown algo 'null'"),
        ("output_dir=/dev/null/run", "not a directory"),
        ("model=smol135", "Did you mean 'smol135m'"),
        ("data.pth=x", "Did you mean 'data.path'"),
        ("temperature=0.7", "Did you mean 'trainer.temperature'"),
        ("trainr.top_k=3", "Did you mean 'trainer.top_k'"),
        ("trainer.temprature=0.7", "Did you mean 'trainer.temperature'"),
        ("algo.update_per_step=2", "Did you mean 'algo.updates_per_step'"),
        ("reward.acuracy.weight=2", "Did you mean 'accuracy'"),
        ("reward=[accuracy,fromat]", "Did you mean 'format'"),
        ("reward.mine.weight=2", "reward.mine.function=file.py:name"),
        ("reward.format=0.5", "set reward.format.weight"),
        ("reward.accuracy=null", "No reward has a weight"),
        ("reward.accuracy.wieght=2", "Did you mean 'reward.accuracy.weight'"),
        ("reward.cosine.max_len=9", "Unknown setting 'reward.cosine.max_len'"),
        ("reward.repetition.max_penalty=1", "max_penalty=1 is invalid"),
        ("reward.mine.function=mine.py:score", "mine.py does not exist"),
        ("reward.mine.function=mine.py", "names no function"),
        ("reward.accuracy_reward.function=math:sin", "Two rewards would be logged"),
        ("reward.mine.function=math:pi", "not a function"),
        ("reward.mine.function=no_such_module:f", "cannot be loaded: ModuleNotFoundError"),
        ("reward.accuracy.function=math:sin reward.length.weight=1", "not with this task's scorer"),
        ("algo.valid_threshold=0.5", "of algo=gpg, not of algo=grpo"),
        ("trainer.max_steps=3", "set steps"),
        ("trainer.per_device_train_batch_size=8", "prompts_per_step"),
        ("trainer.use_vllm=true", "set rollout"),
        ("rollout=vllm", "vLLM is not installed"),
        ("rollout=local trainer.vllm_tensor_parallel_size=2", "no effect without rollout=vllm"),
        ("peft=qlora distributed=zero3", "cannot be sharded"),
        ("distributed.offload=true", "Did you mean 'trainer.offload'"),
        ("remote_dir=sftp://me:secret@host/run", "would be saved with the run"),
        ("remote_dir=nosuch://bucket/run", "remote_dir=nosuch://bucket/run cannot be used"),
        ("algo.beta=0 trainer.beta=1", "the same setting"),
        ("steps=0", "steps=0 is invalid"),
        ("steps=1.5", "steps=1.5 is invalid"),
        ("steps=true", "steps='True' is invalid"),
        ("num_generations=1", "2 or more"),
        ("learning_rate=-1", "learning_rate=-1 is invalid"),
        ("trainer.temperature=hot", "trainer.temperature='hot' is invalid"),
        ("algo=gpg algo.updates_per_step=4", "no ratio"),
        ("algo=gpg for_algo.gpg.epsilon=0.1", "error: for_algo.gpg.epsilon=0.1 is invalid"),
        ("trainer.updates_per_step=65", "error: trainer.updates_per_step=65 is more than"),
        ("trainer.fp16_full_eval=true", "error: trainer.fp16_full_eval is not supported.*set fp16"),
        ("logger.group=ablation", "error: logger.group has no effect"),
        ("max_round=3 algo=dapo", "Did you mean 'algo.max_rounds'"),
        ("algo=prime algo.gamma=0.9", "of algo=ppo and algo=reinforce_pp, not of algo=prime"),
        ("algo=ppo algo.critic_lr=1e-4", "Did you mean 'algo.critic_"),
        ("for_algo.pop.lam=0.9", "Did you mean 'ppo'"),
        ("for_algo.ppo.lamda=0.9", "Did you mean 'for_algo.ppo.lam'"),
        ("for_algo.prime.lam=0.9", "of algo=ppo, not of algo=prime"),
        ("peft.r=8", "of peft=lora"),
        ("peft=lora peft.r=0", "peft.r=0 is invalid"),
        ("peft=lora peft.lora_alfa=8", "Did you mean 'peft.lora_alpha'"),
        ("data.path=missing.csv", "does not exist"),
        ("data=arithmetic", "model.name=no/such-model cannot be loaded"),
    ],
)
def test_an_invalid_override_is_rejected_before_a_model_loads(overrides, message, run):
    with pytest.raises(SystemExit, match=message):
        run("model.name=no/such-model", *overrides.split())


@pytest.mark.parametrize("override", ["stpes=3", "temprature=1", "algo.beta=-1", "for_algo.gpg.lam=1"])
def test_a_mistyped_key_or_value_does_not_import_pytorch(override, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "grpo_ext.train", override]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "error: " in result.stderr
    assert " torch" not in result.stderr


def test_help_does_not_import_pytorch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "grpo_ext.train", "--help"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"algo: {', '.join(sorted(TRAINERS))}" in result.stdout
    assert "torch" not in result.stderr
