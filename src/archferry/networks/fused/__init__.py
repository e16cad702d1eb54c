"""Trains a stack of narrow cells on a GPU with a few Triton kernels, each doing many layers.

The modules stay the only definition of a network. `trace` runs them once on symbols and records a
`graph`; `steps` turns it into rows of work for both passes; `schedule` batches independent rows
into launches and places every map in one arena; `run` executes them with `kernels`.
"""
