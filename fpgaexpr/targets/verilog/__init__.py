"""The target `verilog`: Verilog-2005 with AXI4-Stream ports, unrolled or folded."""
