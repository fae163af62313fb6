"""The target `hls`: C++ for Vitis HLS, as a dataflow region between AXI4-Stream ports."""
