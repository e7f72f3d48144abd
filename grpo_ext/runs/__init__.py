"""The files of a run directory, the progress bar and the experiment trackers."""
