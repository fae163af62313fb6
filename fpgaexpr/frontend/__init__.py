"""Front ends, which turn a user's model into a real-valued `Program`.

From the bottom up: `values` is the graph that tracing records, `tracer` is the array that records
it, and `layers` writes every operator once on that array. The package for each framework is a table
from its operators onto the layers. `formula` parses text, and stands apart. `formats` says which
front end reads which file, and `options` and `ports` let the user choose a model's ports.
"""
