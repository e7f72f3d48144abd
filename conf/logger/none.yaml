# Metrics go to the run directory and the terminal.
name: none
