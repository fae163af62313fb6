"""Runs a Yosys script on Verilog sources."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..progress import step
from . import process, tools

# Yosys would otherwise merge a tree of adders into a compressor that it maps poorly.
_ONE_CHAIN_PER_ADDER = r"""
(* techmap_celltype = "$add $sub" *)
module one_chain (A, B, Y);
  parameter A_SIGNED = 0, B_SIGNED = 0, A_WIDTH = 1, B_WIDTH = 1, Y_WIDTH = 1;
  parameter _TECHMAP_CELLTYPE_ = "";
  localparam [0:0] SUB = _TECHMAP_CELLTYPE_ == "$sub";
  input [A_WIDTH-1:0] A;
  input [B_WIDTH-1:0] B;
  output [Y_WIDTH-1:0] Y;
  wire [Y_WIDTH-1:0] X, CO;
  \$alu #(.A_SIGNED(A_SIGNED), .B_SIGNED(B_SIGNED), .A_WIDTH(A_WIDTH), .B_WIDTH(B_WIDTH),
          .Y_WIDTH(Y_WIDTH))
    _TECHMAP_REPLACE_ (.A(A), .B(B), .CI(SUB), .BI(SUB), .X(X), .Y(Y), .CO(CO));
endmodule
"""


def run_yosys(work: Path, sources: Sequence[str], recipe: str) -> None:
    """Read Verilog sources into Yosys, and run the commands in `recipe` on them.

    `work` holds the sources and their memory files. It gains yosys.log, and one_chain.map for the
    recipe to use.
    """
    yosys = tools.find("yosys")
    (work / "one_chain.map").write_text(_ONE_CHAIN_PER_ADDER)
    (work / "synthesis.ys").write_text(f"read_verilog -defer {' '.join(sources)}\n{recipe}\n")
    with step("Synthesising with Yosys"):
        command = [str(yosys.path), "-qq", "-l", "yosys.log", "-s", "synthesis.ys"]
        process.run(command, cwd=work, env=yosys.env, what="Yosys")
