"""Statistics of a real program on sample inputs, from which ranges are chosen.

`input_ranges` settles the range and grid of each input. It uses the samples, the user's
`input_range`, and any quantisers of the model's own, which `inputs` recognises. `statistics` then
runs the program, and records the range of every node and the covariance of what each layer's
weights multiply. Both use `tails` to estimate how far unseen inputs go beyond the extremes seen.
"""
