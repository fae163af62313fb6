"""Chooses the width and the format of every value and weight (mixed-precision quantisation).

`context` holds a calibrated program with its goal, and lists the *width variables*: one for each
value with a format of its own, and one for each layer's weights. `sensitivity` measures how much
rounding each of them disturbs the outputs, and `costs` says what each bit costs. `search` turns the
two into a path of ever wider designs, by greedy bit allocation, and bisects it for the first that
meets the goal. `formats` turns a range and a width into a scale and a zero point.
"""
