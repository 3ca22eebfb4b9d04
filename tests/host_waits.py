"""Reads from a traced TensorFlow graph where a GPU would wait for the host.

Outside XLA the host runs each loop, and waits wherever one of its operations needs a value that
the device has computed. Under XLA it waits at most once for each turn of a loop.
"""

import tensorflow as tf
from tensorflow.python.framework import kernels


def loops_outside_xla(graph):
    """The condition and the body of each loop that TensorFlow itself runs."""
    for op in graph.get_operations():
        inner = [] if is_compiled(graph, op) else list(called(graph, op))
        if "While" in op.type:
            yield inner
        for each in inner:
            yield from loops_outside_xla(each)


def step_loops(graph):
    """The number of steps in one turn of each loop."""
    found = []
    for op in graph.get_operations():
        for each in called(graph, op):
            found += step_loops(each)
        if "While" in op.type:
            [body] = (each for each in called(graph, op) if "body" in each.name)
            kernels = [each for inner in body.get_operations() for each in called(body, inner)]
            # A kernel calls its step once for each that it runs.
            calls = [op for each in kernels for op in each.get_operations() if "Call" in op.type]
            found.append(len(calls) or 1)
    return found


def waits(graphs):
    """The operations that take a value from the device into the host's memory."""
    return [
        op.name
        for graph in graphs
        for op in graph.get_operations()
        for index, x in enumerate(op.inputs)
        if takes_on_host(op, index) and not is_on_host(x)
    ] + [y.name for g in graphs if "cond" in g.name for y in g.outputs if not is_on_host(y)]


def called(graph, op):
    for attribute in op.node_def.attr.values():
        if attribute.func.name:
            function = graph._get_function(attribute.func.name)
            yield function.graph


def is_compiled(graph, op):
    return op.node_def.attr["_XlaMustCompile"].b


def takes_on_host(op, index):
    return in_host_memory(op, op.op_def.input_arg, index, op.inputs[index].dtype)


def is_on_host(x):
    op = x.op
    if op.type == "Identity":
        return is_on_host(op.inputs[0])
    if op.type in ("Const", "Placeholder"):  # Known before the turn begins, or a counter
        return True
    return in_host_memory(op, op.op_def.output_arg, x.value_index, x.dtype)


def in_host_memory(op, arguments, index, dtype):
    """Whether the GPU kernel of `op` keeps one of its inputs or outputs in the host's memory."""
    if "Call" in op.type or op.type == "Identity":
        return False
    names = [
        each.name
        for each in arguments
        for _ in range(op.get_attr(each.number_attr) if each.number_attr else 1)
    ]
    for kernel in kernels.get_registered_kernels_for_op(op.type).kernel:
        fits = (
            op.get_attr(c.name).as_datatype_enum in c.allowed_values.list.type
            for c in kernel.constraint
        )
        if kernel.device_type in ("GPU", "DEFAULT") and all(fits):
            return names[index] in kernel.host_memory_arg
    return dtype != tf.variant  # Without a GPU kernel, the operation runs on the host.
