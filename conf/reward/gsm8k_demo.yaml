# The rewards of the GSM8K demo.
accuracy:
  weight: 2.0
format:
  weight: 1.0
tag_count:
  weight: 0.5
