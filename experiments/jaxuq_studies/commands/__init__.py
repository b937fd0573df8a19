"""The commands that run the studies.

`jaxuq` calls each one's `define` and `run` with `values`: absl's flag values, plus
`define_each` and the `parse_` methods with which every command reads its lists.
"""
