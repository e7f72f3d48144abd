defaults:
  - no_directory
  - _self_
  - model: null
  - prompt: null
  - rollout: auto

run: null # a run, a checkpoint, an adapter or a sweep, or a list of them. Or model=, or model.name=
tasks: null # by default the file in data.path, else the run's held-out problems, else gsm8k
protocol: own # the run's prompt and verifier; or lighteval, for its standard prompts and metrics
greedy: true
num_generations: null # k, for avg@k, pass@k and maj@k. By default 16 for AIME and AMC, and otherwise none
baseline: true # also score the model that a run started from
trust_run_code: false # allow the code that a moved or downloaded run names
seed: 0
output_dir: null # evaluations/ in the run; for a model, a new directory under outputs/
sampler_memory_gb: null # most of a GPU's free memory, or 4 on a CPU

# These default to the run's settings, or for a model without a run to the training defaults.
max_completion_length: null
temperature: null
top_k: null
top_p: null
stop_strings: null # [] for none
reward_timeout: null
reward_retries: null

data: {} # path, eval_size, question_column, answer_column and the other keys of training
env: {} # the run's by default. env=PRESET replaces it, and env.KEY changes one key of training
vllm: {} # arguments of vllm.LLM, such as tensor_parallel_size

hydra:
  help:
    template: |
      Score a run, a sweep or a model through lighteval.

        python -m grpo_ext.evaluate run=RUN tasks=[gsm8k,math500] num_generations=8
        python -m grpo_ext.evaluate model=qwen1.5b data.path=mine.csv

      Tasks: gsm8k, math500, aime24, aime25, amc23, minerva, olympiadbench, gpqa, countdown, arithmetic, held_out.
      docs/evaluation.md explains these settings:

      $CONFIG
