defaults:
  - _self_
  - algo: grpo
  - model: qwen0.5b
  - data: gsm8k
  - prompt: boxed
  - reward: accuracy
  - rollout: auto
  - peft: none
  - distributed: none
  - logger: none
  - env: none # after the groups that its presets override
  - experiment: null
  - override hydra/job_logging: stdout

# A step is one rollout and the updates on it. Every algorithm gets the same sizes, so that runs can be compared.
steps: 500
max_generated_tokens: null # a second limit, for comparing algorithms that sample different amounts
prompts_per_step: 8
num_generations: 8
max_completion_length: null # 512 tokens, or 4096 for a model in thinking mode
learning_rate: null # the algorithm's default. A list is searched for the best rate before training
max_learning_rate_trials: null # the most runs that such a search may train; by default 4 more than the list has rates
seed: 0
output_dir: null # a new directory under outputs/. If it is set, repeating the command resumes the run
remote_dir: null # an fsspec URL, such as s3://bucket/run, for a copy of the run directory
eval_every: 50 # 0: never
save_every: 100 # 0: only when the run is stopped
schedule: {} # settings that change over steps, such as beta: [[1, 0], [100, 0.04]]

# Any other field of the algorithm's config class.
trainer: {}

hydra:
  run:
    dir: ${job_directory:${output_dir},${oc.env:GRPO_EXT_RUN,outputs}}
  sweep:
    dir: ${job_directory:${output_dir},${oc.env:GRPO_EXT_SWEEP,multirun}}
  # The run writes its own config.yaml. Hydra would write its copy before a used directory or a secret is rejected.
  output_subdir: null
  job_logging:
    root:
      level: WARNING
  help:
    header: |
      Train a language model with GRPO, Dr.GRPO, DAPO, GPG, PPO, PRIME or a related algorithm.

        python -m grpo_ext.train experiment=quickstart
        python -m grpo_ext.train algo=dapo model=qwen1.5b algo.epsilon_high=0.3 trainer.temperature=0.9
        python -m grpo_ext.train -m algo=grpo,gpg seed=0,1,2
    footer: |
      algo.NAME and trainer.NAME set any field of the algorithm's config class: see docs/configuration.md.
