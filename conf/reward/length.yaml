length:
  weight: 1.0
