"""The AXI4-Lite wrapper under its C driver, the DMA wrapper under its PYNQ driver, and FuseSoC."""

import ctypes
import runpy
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from board_bench import assert_same, stored_rows, two_ways, written

from fpgaexpr.toolchain import process, tools

STDIN = "32'h8000_0000"
# Each line on standard input is one access: write?, address and data. The reply is resp and data.
AXI_MASTER = f"""
module bench;
  reg aclk = 0, aresetn = 0, aw = 0, w = 0, ar = 0, ready = 0, writes;
  reg [3:0] address;
  reg [31:0] data;
  wire awready, wready, arready, bvalid, rvalid;
  wire [1:0] bresp, rresp;
  wire [31:0] rdata;
  model_axi_lite dut(aclk, aresetn, address, aw, awready, data, 4'hf, w, wready, bresp, bvalid,
                     ready, address, ar, arready, rdata, rresp, rvalid, ready);
  always #1 aclk = !aclk;
  always @(posedge aclk) begin
    if (aw && awready) aw <= 0;
    if (w && wready) w <= 0;
    if (ar && arready) ar <= 0;
  end
  initial begin
    #8 aresetn = 1;
    while ($fscanf({STDIN}, "%h %h %h", writes, address, data) == 3) begin
      w = writes;
      repeat ($random & 1) @(negedge aclk);
      {{aw, ar}} = {{writes, !writes}};
      while (!bvalid && !rvalid || $random & 1) @(negedge aclk);
      $display("%h %h", writes ? bresp : rresp, writes ? 32'd0 : rdata);
      $fflush;
      ready = 1;
      @(negedge aclk) ready = 0;
    end
    $finish;
  end
endmodule
"""
# Each line is a word and its tlast. After the last, the reply is printed up to its own.
DMA = f"""
module bench;
  reg aclk = 0, aresetn = 0, valid = 0, last, ready = 0, taken;
  reg [63:0] data;
  wire room, has_word, ends;
  wire [63:0] word;
  model_top dut(aclk, aresetn, data, valid, room, last, word, has_word, ready, ends);
  always #1 aclk = !aclk;
  always @(posedge aclk) begin
    ready <= $random;
    taken <= valid && room;
    if (aresetn && has_word && ready) $display("%h %h", word, ends);
  end
  initial begin
    #8 aresetn = 1;
    while ($fscanf({STDIN}, "%h %h", data, last) == 2) begin
      valid = 1;
      @(negedge aclk) while (!taken) @(negedge aclk);
      valid = 0;
      repeat ($random & 1) @(negedge aclk);
      if (last) repeat (2000) @(negedge aclk);
      if (last) $fflush;
    end
    $finish;
  end
endmodule
"""
HOOKS = """
#include <stdint.h>
uint32_t (*transact)(int writes, uint32_t address, uint32_t data);
#define MODEL_READ(registers, index) ((void)registers, transact(0, 4 * index, 0))
#define MODEL_WRITE(registers, index, value) transact(1, 4 * index, value)
#include "axi_lite/model_driver.c"
"""


@contextmanager
def icarus(folder, design, wrapper, bench):
    (folder / "bench.v").write_text(bench)
    sources = [*design.manifest["sources"], wrapper, "bench.v"]
    subprocess.run(["iverilog", "-o", "bench.vvp", *sources], cwd=folder, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["vvp", "../bench.vvp"], cwd=folder / "rtl", **pipes) as simulator:
        try:
            yield simulator
        finally:
            simulator.kill()


SHAPES = [{"interval": 1}, {"interval": 30}, {"interval": 60, "number": "float32"}]


@pytest.mark.parametrize("options", SHAPES, ids=str)
def test_the_c_driver_through_axi_lite(tmp_path, need, options):
    need("iverilog")
    folder = tmp_path / "out"
    design = written(folder, None, target="verilog", **two_ways(), **options)
    (folder / "hooks.c").write_text(HOOKS)
    flags = "-std=c99 -Wall -Wextra -Wconversion -Werror -shared -fPIC hooks.c -o driver.so"
    subprocess.run(["cc", *flags.split()], cwd=folder, check=True)
    driver, responses = ctypes.CDLL(str(folder / "driver.so")), []
    with icarus(folder, design, "axi_lite/model_axi_lite.v", AXI_MASTER) as simulator:

        @ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_int, ctypes.c_uint32, ctypes.c_uint32)
        def transact(writes, address, data):
            simulator.stdin.write(f"{writes:x} {address:x} {data:x}\n")
            response, word = simulator.stdout.readline().split()
            responses.append(int(response))
            return int(word, 16)

        ctypes.c_void_p.in_dll(driver, "transact").value = ctypes.cast(
            transact, ctypes.c_void_p
        ).value
        assert transact(0, 0, 0) == int(design.manifest["identity"], 16)
        for step in (0, 12, 0), (1, 0, 5), (1, 8, 5):  # two faults, and a frame left open
            transact(*step)
        assert responses == [0, 2, 2, 0] and driver.model_driver_start(None) == 0
        inputs, expected = stored_rows(design)
        inputs = list(map(np.ascontiguousarray, inputs))
        got = [np.zeros(y.shape, y.dtype) for y in expected]
        for row in zip(*inputs, *got, strict=True):
            assert driver.model_driver_run(None, *(array.ctypes for array in row)) == 0
    assert_same(got, expected)
    assert not any(responses[4:])


@pytest.mark.parametrize("options", SHAPES, ids=str)
def test_the_pynq_driver_through_the_dma_wrapper(tmp_path, need, monkeypatch, options):
    need("iverilog")
    folder, given = tmp_path / "out", two_ways()
    design = written(folder, "pynq-z2", **given, **options)
    with icarus(folder, design, "board/model_top.v", DMA) as simulator:
        buffers = []

        def send(words):
            lines = (f"{word:x} {n == len(words):d}\n" for n, word in enumerate(words.tolist(), 1))
            simulator.stdin.write("".join(lines))
            for n in range(len(buffers[-1])):
                word, last = simulator.stdout.readline().split()
                buffers[-1][n] = int(word, 16)
                assert int(last) == (n == len(buffers[-1]) - 1)

        dma = SimpleNamespace(
            sendchannel=SimpleNamespace(transfer=send, wait=list),
            recvchannel=SimpleNamespace(transfer=buffers.append, wait=list, idle=True),
        )
        pynq = SimpleNamespace(
            Overlay=lambda path: SimpleNamespace(dma=dma),
            allocate=lambda shape, dtype: nullcontext(np.zeros(shape, dtype)),
        )
        monkeypatch.setitem(sys.modules, "pynq", pynq)
        driver = (folder / "board/model_pynq.py").rename(folder / "model_pynq.py")
        model = runpy.run_path(str(driver))["Model"]()
        for rows in (slice(5), slice(5, 6)):
            inputs = [3 * x[rows] for x in given["samples"]]
            assert_same(model(*inputs), design(*inputs))


def test_fusesoc_lints_the_core_and_the_wrappers_are_clean(tmp_path, need):
    need("verilator")
    tool = tools.find("verilator")
    for board in ("icebreaker", "pynq-z2"):
        folder = tmp_path / board
        design = written(folder, board, interval=30, **two_ways())
        sources = [*design.manifest["sources"], *map(str, folder.glob("board/*.v"))]
        lint = [tool.path, "--lint-only", "-Wall", "--top-module", "model_top", *sources]
        process.run(lint, cwd=folder, env=tool.env)
    command = ["fusesoc", "--cores-root", ".", "run", "--target", "lint", "fpgaexpr:designs:model"]
    process.run(command, cwd=folder, env={**tool.env, "HOME": str(tmp_path)})
