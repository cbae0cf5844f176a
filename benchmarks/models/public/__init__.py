"""Networks of public projects, each with its source's framework, formulas and spelling.

The spelling is what is measured, so a formula must not be changed for an equal one.

A network's module has `build(wrap, dtype, tiny)`, which gives the model in training mode and its input.
Parameters are float32, and `dtype` is the type of the computation.
"""
