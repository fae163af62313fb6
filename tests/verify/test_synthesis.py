import json

import pytest

from fpgaexpr.verify import synthesis

MODULE = """module top (input clk, input [7:0] a, input [7:0] b, output reg [{high}:0] y);
  always @(posedge clk) y <= a {operator} b;
endmodule
"""


@pytest.fixture
def folder(tmp_path, need):
    need("yosys")
    (tmp_path / "my design/rtl").mkdir(parents=True)
    manifest = {"format": 1, "top": "top", "sources": ["rtl/top.v"]}
    (tmp_path / "my design/manifest.json").write_text(json.dumps(manifest))
    return tmp_path / "my design"


def test_an_adder_takes_a_lut_a_bit_and_one_carry_chain(folder):
    (folder / "rtl/top.v").write_text(MODULE.format(high=7, operator="+"))
    assert synthesis.count_luts(folder) == {"lut": 8, "ff": 8, "carry4": 2}


def test_a_multiplier_is_a_dsp_on_xilinx_and_luts_otherwise(folder):
    (folder / "rtl/top.v").write_text(MODULE.format(high=15, operator="*"))
    cells = synthesis.xilinx_cells(folder)
    assert (cells["dsp"], cells["lut"]) == (1, 0)
    assert synthesis.count_luts(folder)["lut"] > 50
