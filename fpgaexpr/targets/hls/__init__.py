"""The target `hls`: C++ for Vitis HLS, as a dataflow region between AXI4-Stream ports.

It takes its lanes from `hardware.plan.assign_lanes`, as Verilog does, and `hardware.schedule`
defines stream, beat, lane, bank and the other shared terms. The control differs. A *task* is a
function that runs once a frame, beside all the others of its *region*. A *channel* is a blocking
FIFO between two tasks, so there are no credits. A *step* is one pass of a task's pipelined loop: it
may fill a ring, run an iteration of the stage, or both.

`design` makes the plan. It reads the lanes through `planning`, and `regions` turns the program into
tasks and sizes the `channels` between them. Each kind of task has a file:

- `buses` has the ports, and `movers` the tasks that fork and regroup streams.
- `stages` has a folded stage. `stage_loop` times it, with its rings from `windows` and its shared
  multipliers from `pairs`, and `stage_writer` prints it.
- `recurrence` has a scan or a state, and `unrolled` a whole unrolled network.

`project` prints a plan, through a new `unit` with its `roms`, and the files in hls_templates/.
`estimate` and `parts` predict its resources.
"""
