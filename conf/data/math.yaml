name: math
path: DigitalLearningGmbH/MATH-lighteval
drop_unusable: true # a solution with an empty box has no reference answer
