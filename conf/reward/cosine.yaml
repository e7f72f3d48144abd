cosine:
  weight: 1.0
