# TinyZero's rewards: inside its tags, a correct answer scores 1 and an incorrect one 0.1.
accuracy:
  weight: 0.9
format:
  weight: 0.1
