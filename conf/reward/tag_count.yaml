tag_count:
  weight: 1.0
