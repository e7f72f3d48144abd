# Metrics also go to Trackio's database on this machine.
name: trackio
