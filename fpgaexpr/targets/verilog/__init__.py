"""The target `verilog`: Verilog-2005 with AXI4-Stream ports, unrolled or folded.

`project.py` writes the folder, from the top module that `unrolled.py` or `folded.py` builds.
Control logic is written on the typed layer of `module.py` and `signals.py`, which checks names,
widths and drivers. `datapath.py` prints arithmetic from netlists, and `verilator.py` simulates.
"""
