format:
  weight: 1.0
