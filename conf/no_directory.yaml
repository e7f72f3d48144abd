# For commands other than training: Hydra writes no files and no log messages.
defaults:
  - override hydra/job_logging: stdout

hydra:
  run:
    dir: ${oc.env:GRPO_EXT_SCRATCH}
  sweep:
    dir: ${oc.env:GRPO_EXT_SCRATCH}
  output_subdir: null
  job_logging:
    root:
      level: WARNING
