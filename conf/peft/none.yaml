# Train all weights.
name: none
