"""Ways to build an HLS folder: with the vendor's types, or with its tasks running at once."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

REGION = re.compile(r"(?ms)^#pragma HLS DATAFLOW\n(.*?)^}")
CALL = re.compile(r"(?m)^    \w+\([\w\s,]*\);")
DEPTH = re.compile(r"#pragma HLS STREAM variable=(\w+) depth=(\d+)")


def vendor_types():
    """Compiler options for AMD's ap_int.h and hls_stream.h. hls4ml itself is never imported."""
    headers = Path(find_spec("hls4ml").origin).parent / "templates/vivado/ap_types"
    stream = "-DFPGAEXPR_STREAM_HEADER=<hls_stream.h>"
    return ["-std=c++14", "-DFPGAEXPR_AP_INT", stream, f"-isystem{headers}"]


def quick_build():
    """Compiler options that take a third of the time."""
    return ["-O0", f'-DFPGAEXPR_STREAM_HEADER="{Path(__file__).with_name("hls_quick.h")}"']


def make_concurrent(source):
    """Rewrite a source so that it does what its DATAFLOW and STREAM pragmas say, and return the
    compiler options for it."""

    def at_once(region):
        calls = CALL.sub(r"    region.spawn([&] { \g<0> });", region[1])
        return f"    concurrent::region region;\n{calls}    region.join();\n}}"

    source.write_text(DEPTH.sub(r"\1.limit(\2);", REGION.sub(at_once, source.read_text())))
    shutil.copy(Path(__file__).with_name("hls_concurrent.h"), source.parent)
    return ["-std=c++14", '-DFPGAEXPR_STREAM_HEADER="hls_concurrent.h"']
