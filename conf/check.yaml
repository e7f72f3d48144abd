defaults:
  - train
  - _self_

hydra:
  # A check writes no files, so Hydra's directories are temporary.
  run:
    dir: ${oc.env:GRPO_EXT_SCRATCH}
  sweep:
    dir: ${oc.env:GRPO_EXT_SCRATCH}
  help:
    header: |
      Check a run before it starts: its prompt, reference answers, rewards, signal, memory, disk and time.
      It takes the overrides of grpo_ext.train, saves nothing, and exits with 1 if the run cannot work.

        python -m grpo_ext.check algo=prime model=qwen7b data.path=mine.csv
