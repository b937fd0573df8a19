"""PyTorch modules, whose layers are chosen as those of JAX models are.

`tracing` runs a module once and writes its `operations` into the same kind of graph.
Each chosen value has an address in the pass, where `watching` finds it in later ones.
"""
