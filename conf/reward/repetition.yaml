repetition:
  weight: 1.0
