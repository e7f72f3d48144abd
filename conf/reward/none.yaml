# For algo=distill, which needs no reward and so no reference answers.
none:
  weight: 1.0
