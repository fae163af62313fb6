"""Rewrites a real program in integer arithmetic, once its formats are chosen.

`apply` walks the program and hands each stage to `stage`, which decides how precise every node must
be, from the calibrated sizes in `magnitudes`. It builds on three toolkits:

- `linear` keeps a real value as a sum of scaled integers, and requantises one to a format.
- `products` turns real weights into integers, which `rounding` rounds by GPTQ.
- `functions` approximates a unary function by a table or by piecewise polynomials.
"""
