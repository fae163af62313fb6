"""The typed layer of signals, registers and memories: what it prints, and what it refuses."""

import subprocess

import numpy as np
import pytest

from fpgaexpr.targets.verilog.module import Module, WritePort
from fpgaexpr.targets.verilog.roms import Roms
from fpgaexpr.targets.verilog.signals import (
    HdlError,
    Signal,
    all_of,
    any_of,
    concat,
    constant,
    first_match,
    mux,
    signed,
    sized,
)


class Ports:
    """A module with the one-bit inputs p, q and r, the four-bit a and b, and the byte `wide`."""

    def __init__(self):
        self.module = module = Module("net", "test", "A test.")
        module.clock_and_reset()
        self.p, self.q, self.r = map(module.input, "pqr")
        self.a, self.b = module.input("a", 4), module.input("b", 4)
        self.wide = module.input("wide", 8)


def inverter():
    module = Module("net", "inverter", "Inverts four bits.")
    module.assign(module.output("y", 4), ~module.input("a", 4))
    return module


@pytest.mark.parametrize(
    ("build", "text", "width"),
    [
        (lambda s: s.a + s.b + 1, "a + b + 4'd1", 4),
        (lambda s: s.a - (s.b - 1), "a - (b - 4'd1)", 4),
        (lambda s: s.a + -3, "a + -4'd3", 4),
        (lambda s: s.p & (s.q & s.r), "p && q && r", 1),
        (lambda s: s.p | s.q & ~s.r, "p || (q && !r)", 1),
        (lambda s: ~(s.p & (s.a == 3)), "!(p && a == 4'd3)", 1),
        (lambda s: ~s.a & s.b, "~a & b", 4),
        (lambda s: (s.a & s.b) != 0, "(a & b) != 4'd0", 1),
        (lambda s: signed(s.a) >= -8, "$signed(a) >= $signed(-4'd8)", 1),
        (lambda s: s.a + mux(s.p, 1, mux(s.q, 2, 3)), "a + (p ? 4'd1 : (q ? 4'd2 : 4'd3))", 4),
        (lambda s: first_match([(s.p, s.a), (s.q, 1)], 0), "p ? a : q ? 4'd1 : 4'd0", 4),
        (lambda s: concat([s.p, s.wide[2:5], s.a[-1]]), "{a[3], wide[4:2], p}", 5),
        (lambda s: s.a.extend(6), "{2'd0, a}", 6),
        (lambda s: s.wide.split(4)[1], "wide[7:4]", 4),
        (lambda s: s.p[0], "p", 1),
        (lambda s: all_of([]), "1'b1", 1),
        (lambda s: any_of([]), "1'b0", 1),
    ],
)
def test_expressions_know_their_text_and_width(build, text, width):
    value = build(Ports())
    assert (value.text, value.width) == (text, width)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.a + s.wide, "`wide` has 8 bits, where 4 are needed"),
        (lambda s: s.a == s.wide, "`wide` has 8 bits"),
        (lambda s: s.p & s.a == 3, "`a` has 4 bits, where 1"),
        (lambda s: mux(s.a, s.p, s.q), "`a` has 4 bits, where 1"),
        (lambda s: mux(s.p, s.a, s.wide), "`a` has 4 bits, where 8"),
        (lambda s: all_of([s.a, s.b]), "`a` has 4 bits, where 1"),
        (lambda s: s.a + 16, "16 does not fit 4 bits"),
        (lambda s: s.a + -9, "-9 does not fit 4 bits"),
        (lambda s: s.a + mux(s.p, 16, 0), "16 does not fit 4 bits"),
        (lambda s: constant(0, 0), "does not fit 0 bits"),
        (lambda s: s.a.extend(3), "cannot be extended to 3"),
        (lambda s: s.a > -1, "is unsigned"),
        (lambda s: signed(s.a) < 8, "not a signed value of 4 bits"),
        (lambda s: signed(s.a) < s.b, "not a signed value of 4 bits"),
        (lambda s: signed(s.a) < signed(s.wide), "not a signed value of 4 bits"),
        (lambda s: s.a < signed(s.b), "can only be compared"),
        (lambda s: signed(s.a) + 1, "can only be compared"),
        (lambda s: concat([s.a, mux(s.p, 1, 2)]), "nothing gives a width"),
        (lambda s: concat([]), "needs at least one part"),
        (lambda s: sized(3), "nothing gives a width"),
        (lambda s: s.a[4], "no bits 4:5"),
        (lambda s: s.a[2:2], "no bits 2:2"),
        (lambda s: s.wide.split(3), "no bits 6:9"),
        (lambda s: s.p and s.q, "has no value in Python"),
    ],
)
def test_a_wrong_expression_is_refused(build, message):
    with pytest.raises(HdlError, match=message):
        build(Ports())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, s: m.assign(m.wire("x", 4), s.wide), "`wide` has 8 bits, where 4"),
        (lambda m, s: m.update(m.register("x", 8), s.a), "`a` has 4 bits, where 8"),
        (lambda m, s: m.delay("x", s.a, enable=s.b), "`b` has 4 bits, where 1"),
        (lambda m, s: m.register("x", 2, reset=4), "4 does not fit 2 bits"),
        (lambda m, s: m.define("x", 3), "nothing gives a width"),
        (lambda m, s: m.wire("x", 0), "would have 0 bits"),
        (lambda m, s: m.wire("a", 4), "declares `a` twice"),
        (lambda m, s: m["x"], "declares no signal `x`"),
        (lambda m, s: m.define("x", s.a + Ports().b), "`b` is not a signal of net_test"),
        (lambda m, s: m.define("x", Signal("y", 1, "wire")), "`y` is not a signal of net_test"),
        (lambda m, s: m.assign(Ports().module.wire("x"), 0), "`x` is not a signal of net_test"),
        (lambda m, s: m.assign(m.define("x", s.p), s.q), "`x` in net_test is driven twice"),
        (lambda m, s: m.update(m.delay("x", s.p), s.q), "`x` in net_test is driven twice"),
        (lambda m, s: m.assign(s.p, s.q), "not declared as wire or output"),
        (lambda m, s: m.assign(m.register("x"), s.q), "not declared as wire or output"),
        (lambda m, s: m.update(m.wire("x"), s.q), "not declared as reg"),
        (lambda m, s: m.registered_mux("x", s.p, [s.a, s.b, s.a]), "2 does not fit 1 bits"),
        (lambda m, s: m.registered_mux("x", s.p, [s.a, s.wide]), "`wide` has 8 bits, where 4"),
        (lambda m, s: m.ram("x", 17, WritePort(s.p, s.a, s.wide), s.b), "`a` has 4 bits, where 5"),
        (lambda m, s: m.ram("x", 16, WritePort(s.p, s.a, s.b), s.wide), "`wide` has 8 bits"),
        (lambda m, s: m.ram("x", 16, WritePort(s.a, s.a, s.b), s.b), "`a` has 4 bits, where 1"),
        (lambda m, s: Roms(m).read("x", [np.arange(8)], [3], s.a, True), "`a` has 4 bits, where 3"),
        (lambda m, s: m.instance(inverter(), "i"), "declares no signal `y`"),
        (lambda m, s: m.instance(inverter(), "i", {"y": m.wire("x", 5)}), "`x` has 5 bits"),
        (lambda m, s: m.instance(inverter(), "i", {"y": s.b}), "not declared as wire or output"),
        (lambda m, s: m.instance(inverter(), "i", {"y": m.define("x", s.b)}), "driven twice"),
        (lambda m, s: m.instance(inverter(), "i", {"y": m.wire("x", 4), "z": 0}), "no port `z`"),
        (lambda m, s: m.instance(inverter(), "a", {"y": m.wire("x", 4)}), "declares `a` twice"),
    ],
)
def test_a_wrong_statement_is_refused(build, message):
    ports = Ports()
    with pytest.raises(HdlError, match=message):
        build(ports.module, ports)


@pytest.mark.parametrize("declare", [Module.wire, Module.register, Module.output])
def test_an_undriven_signal_is_refused(declare):
    module = Ports().module
    declare(module, "x")
    with pytest.raises(HdlError, match="nothing drives `x` in net_test"):
        module.files()


def test_a_register_needs_the_clock_and_the_reset_that_it_uses():
    module = Module("net", "test", "A test.")
    with pytest.raises(HdlError, match="declares no signal `clk`"):
        module.delay("x", module.input("p"))
    module.input("clk")
    with pytest.raises(HdlError, match="declares no signal `rst`"):
        module.update(module.register("y", reset=0), 1)


BENCH = """
module bench;
  reg clk = 0, rst = 1, step = 1;
  wire [3:0] y;
  net_top top (.clk(clk), .rst(rst), .step(step), .y(y));
  initial repeat (10) begin
    #1 clk = 1;
    #1 clk = 0;
    rst = 0;
    $write("%0d ", y);
  end
endmodule
"""


def test_a_counter_a_rom_a_ram_and_an_instance_work_together(need, tmp_path):
    """Each clock stores a row of the ROM in the RAM, and reads the row stored a clock before."""
    need("iverilog")
    top = Module("net", "top", "A test.")
    top.clock_and_reset()
    step = top.input("step")
    count = top.register("count", 2, reset=0)
    top.update(count, mux(count == 2, 0, count + 1), enable=step)
    word = Roms(top).read("table", [np.array([3, 9, 14])], [4], count, as_memory=False)
    stored = top.ram("store", 3, WritePort(step, count, word), top.delay("previous", count))
    top.output("y", 4)
    top.instance(inverter(), "inverter", {"a": stored})
    files = {**top.files(), "bench.v": BENCH}
    assert list(files) == ["net_inverter.v", "net_top.v", "bench.v"]
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    subprocess.run(["iverilog", "-g2005", "-o", "bench", *files], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["vvp", "bench"], cwd=tmp_path, text=True)
    assert printed.split()[2:8] == ["12", "6", "1", "12", "6", "1"]
