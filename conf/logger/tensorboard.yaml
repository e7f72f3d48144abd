# Metrics also go to tensorboard/ in the run directory.
name: tensorboard
