"""Builds small TFLite files with LiteRT's own schema, and runs them on its reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4  # fused activations
SAME, VALID = 0, 1


class Graph:
    """One subgraph. A tensor is its index, and an array that is given as an operand is a constant.

    A `quantisation` is `(scale, zero_point)`, with a third item for the axis of several scales.
    """

    def __init__(self, model=None):
        self.model = model or schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.number, self.own = len(self.model.subgraphs), schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.own)

    def tensor(self, shape=(), dtype="float32", quantisation=None, name=None, **fields):
        tensor = schema.TensorT(list(shape), getattr(schema.TensorType, dtype.upper()), **fields)
        tensor.name = name or f"t{len(self.own.tensors)}"
        if quantisation:
            scale, zero_point, axis = (*quantisation, 0)[:3]
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.ravel(scale).tolist(),
                zeroPoint=[zero_point] * np.size(scale),
                quantizedDimension=axis,
            )
        self.own.tensors.append(tensor)
        return len(self.own.tensors) - 1

    def input(self, *args, **fields):
        self.own.inputs.append(self.tensor(*args, **fields))
        return self.own.inputs[-1]

    def constant(self, data, quantisation=None):
        array = np.asarray(data)
        if not isinstance(data, np.ndarray | np.generic):
            array = array.astype({"i": "int32", "f": "float32", "b": "bool"}[array.dtype.kind])
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        buffer = len(self.model.buffers) - 1
        return self.tensor(array.shape, array.dtype.name, quantisation, buffer=buffer)

    def op(self, kind, inputs, outputs=None, table=None, intermediates=None, **options):
        """Add an operator, and return its only output, or else a list of them.

        `table` names its table of options. By default, the output is like the first input.
        """
        inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        outputs = self.like(inputs[0]) if outputs is None else outputs
        code = getattr(schema.BuiltinOperator, kind)
        version = 2 if kind == "BROADCAST_TO" else 1  # the lowest that LiteRT has
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, version, code))
        listed = [outputs] if isinstance(outputs, int) else outputs
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, listed)
        operator.intermediates = intermediates
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.own.operators.append(operator)
        return outputs

    def like(self, index):
        """Return a new tensor with the type and the quantisation of another."""
        made, other = self.tensor(), self.own.tensors[index]
        self.own.tensors[made].type = other.type
        self.own.tensors[made].quantization = other.quantization
        return made

    def returns(self, *outputs):
        self.own.outputs = list(outputs)
        return self

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path


def run_litert(content, stored, reset=False):
    """Return the stored outputs for rows of stored inputs, which are consecutive calls."""
    runtime = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    runtime.allocate_tensors()
    rows = []
    for row in zip(*stored, strict=True):
        if reset:
            runtime.reset_all_variables()
        for port, x in zip(runtime.get_input_details(), row, strict=True):
            runtime.set_tensor(port["index"], x)
        runtime.invoke()
        rows.append([runtime.get_tensor(port["index"]) for port in runtime.get_output_details()])
    return [np.array(column) for column in zip(*rows, strict=True)]


def weights(graph, rng, shape, dtype="float32", axis=None, spread=None):
    """Add random weights of about unit gain, with a scale for each position of `axis`, if given."""
    spread = spread or 2 / np.sqrt(np.prod(shape[1:]))
    if dtype == "float32":
        return graph.constant(rng.uniform(-spread, spread, shape).astype(dtype))
    count, zero_point = 1 if axis is None else shape[axis], 120 if dtype == "uint8" else 0
    scale = rng.uniform(0.5, 1, count) * spread / 127
    codes = (rng.integers(-120, 128, shape) + zero_point).astype(dtype)
    return graph.constant(codes, (scale, zero_point, axis or 0))


def bias(graph, rng, count, operand, weight):
    """Add a random bias for the products of two tensors, in the type that kernels expect."""
    x, w = graph.own.tensors[operand], graph.own.tensors[weight]
    values = rng.normal(0, 0.3, count)
    if x.quantization is None:
        return graph.constant(values.astype("float32"))
    scale = x.quantization.scale[0] * np.array(w.quantization.scale)
    is_wide = x.type == schema.TensorType.INT16 and w.type == schema.TensorType.INT8
    return graph.constant(
        np.rint(values / scale).astype("int64" if is_wide else "int32"), (scale, 0)
    )


def classifier(dtype="int8", seed=0):
    """Return a small residual network on an image, as the converter would quantise it."""
    graph, rng = Graph(), np.random.default_rng(seed)
    offset = 128 if dtype == "uint8" else 0
    weight_type = {"int16": "int8"}.get(dtype, dtype)

    def coded(scale, zero_point):
        by_type = {"float32": None, "int16": (scale / 256, 0)}
        return by_type.get(dtype, (scale, zero_point + offset))

    def layer(kind, table, x, shape, axis, name, result, **options):
        w = weights(graph, rng, shape, weight_type, None if dtype == "uint8" else axis, 0.4)
        operands = [x, w, bias(graph, rng, shape[axis or 0], x, w)]
        y = graph.tensor((), dtype, result, f"net/{name}/BiasAdd")
        return graph.op(kind, operands, y, table, **options)

    window = {"strideH": 1, "strideW": 1}
    relu = {"fusedActivationFunction": RELU}
    x = graph.input((1, 6, 6, 2), dtype, coded(0.0213, 11), "image")
    a = layer("CONV_2D", "Conv2D", x, (4, 3, 3, 2), 0, "stem", coded(0.017, -128), **window, **relu)
    depthwise = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
    b = layer(*depthwise, a, (1, 3, 3, 4), 3, "mix", coded(0.0231, -7), **window, depthMultiplier=1)
    y = graph.op("ADD", [a, b], graph.tensor((), dtype, coded(0.0191, -128)), "Add", **relu)
    pool = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 2)
    y = graph.op("AVERAGE_POOL_2D", [y], None, "Pool2D", **pool)
    y = graph.op("RESHAPE", [y, [1, 36]])
    y = layer("FULLY_CONNECTED", "FullyConnected", y, (3, 36), None, "head", coded(0.047, 3))
    shares = (2.0**-15, 0) if dtype == "int16" else coded(1 / 256, -128)
    y = graph.op("SOFTMAX", [y], graph.tensor((), dtype, shares, "classes"), "Softmax", beta=1.0)
    return graph.returns(y)


def streaming(dtype="int8", seed=0):
    """Return a convolution along time that keeps its last inputs in a resource variable."""
    graph, rng = Graph(), np.random.default_rng(seed)
    coded = (0.02, -5) if dtype == "int8" else None

    def handle(owner):
        return owner.op(
            "VAR_HANDLE", [], owner.tensor((), "resource"), "VarHandle", sharedName="past"
        )

    start = Graph(graph.model)
    first = start.constant(rng.integers(-3, 4, (1, 2, 1, 3)).astype(dtype), coded)
    start.op("ASSIGN_VARIABLE", [handle(start), first], [])
    graph.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.number)
    x, past = graph.input((1, 1, 1, 3), dtype, coded, "frame"), handle(graph)
    earlier = graph.op("READ_VARIABLE", [past], graph.tensor((1, 2, 1, 3), dtype, coded))
    window = graph.op("CONCATENATION", [earlier, x], None, "Concatenation", axis=1)
    graph.op("ASSIGN_VARIABLE", [past, graph.op("SLICE", [window, [0, 1, 0, 0], [1, 2, 1, 3]])], [])
    w = weights(graph, rng, (2, 3, 1, 3), dtype, 0)
    y = graph.tensor((), dtype, coded and (0.031, 9))
    operands = [window, w, bias(graph, rng, 2, x, w)]
    return graph.returns(
        graph.op("CONV_2D", operands, y, "Conv2D", padding=VALID, strideH=1, strideW=1)
    )


def lstm(dtype="float32", steps=5, *, hybrid=False, extras=(), seed=0, **options):
    """Return a fused LSTM. `extras` may have "coupled", "peepholes", "projection" and "norm"."""
    graph, rng, is_integer = Graph(), np.random.default_rng(seed), dtype == "int8"
    cells, size = 4, 3 if "projection" in extras else 4
    weight_type = "int8" if is_integer or hybrid else "float32"
    shape = (steps, 2, 3) if options.get("timeMajor") else (2, steps, 3)
    x = graph.input(shape, dtype, is_integer and (0.02, -3))
    hidden = is_integer and (1 / 131, 2)
    gates = ["coupled" not in extras, True, True, True]

    def each(make, present):
        return [make() if is_given else -1 for is_given in present]

    from_x = each(lambda: weights(graph, rng, (cells, 3), weight_type), gates)
    from_h = each(lambda: weights(graph, rng, (cells, size), weight_type), gates)
    peeping = ["peepholes" in extras and gate for gate in gates[:3]]
    peepholes = each(
        lambda: weights(graph, rng, (cells,), "int16" if is_integer else weight_type, spread=0.5),
        peeping,
    )
    biases = [bias(graph, rng, cells, x, w) if w >= 0 else -1 for w in from_x]
    inner = [graph.tensor((), "int16", (2.0**-12, 0)) for _ in range(4)]
    inner.append(graph.tensor((), "int8", (1 / 127, -1) if "projection" in extras else hidden))
    projection = [-1, -1]
    if "projection" in extras:
        w = weights(graph, rng, (size, cells), weight_type)
        projection = [w, bias(graph, rng, size, inner[-1] if is_integer else x, w)]
    h = graph.tensor((2, size), dtype, hidden, isVariable=True)
    c = graph.tensor(
        (2, cells), "int16" if is_integer else dtype, is_integer and (2.0**-12, 0), isVariable=True
    )
    norms = each(
        lambda: weights(graph, rng, (cells,), spread=1), ["norm" in extras and g for g in gates]
    )
    operands = [x, *from_x, *from_h, *peepholes, *biases, *projection, h, c, *norms]
    y = graph.tensor((), dtype, hidden, "net/memory/sequence")
    kind, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    options = {"fusedActivationFunction": TANH} | options
    return graph.returns(
        graph.op(kind, operands, y, table, inner if is_integer else None, **options)
    )
