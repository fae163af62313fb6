"""What a design promises about its accuracy, and whether it keeps the promise.

`promise.settle` turns the user's options and samples into a `Goal`. A `Reference` holds the model's
outputs on some rows, and measures a design's against them, which gives `Metrics`. `checks.check`
holds metrics to the goal. An `Evaluator` does all three on the rows that `compile` judges by.
Figures stay numbers until `wording` puts them into words.
"""
