defaults:
  - no_directory
  - _self_

run: null # a run, one of its checkpoints, or an adapter
trust_run_code: false # allow the code that a moved or downloaded run names
output_dir: null # export/ in the run
dtype: null # float32, or the dtype of an existing export. bfloat16 halves the size, but rounds small updates away
repo: null # OWNER/NAME, to push it to the Hub
private: true
space: null # a directory, to write a Space into

hydra:
  help:
    template: |
      Write a run's weights as a full model with its card. On request, push it to the Hub and make a Space's directory.

        python -m grpo_ext.export run=RUN
        python -m grpo_ext.export run=RUN repo=OWNER/NAME space=my-space

      docs/sharing.md explains these settings:

      $CONFIG
