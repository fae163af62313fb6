"""The Keras 3 front end, which works on whichever backend Keras runs.

`graph` walks a model's layers through the tables in `operators`. A layer that no table lists is
called on symbolic tensors, and the `keras.ops` that it uses are walked in turn. `model` declares
the ports and runs Keras for comparison. `file` and `config` open a saved model without running it.

The tables go by class names, so only `backend`, and the modules that import it, start Keras.
"""
