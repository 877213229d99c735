"""Constrained generation on llguidance. Host data only, since both processes use it.

The frontend writes a request's grammar and checks that it compiles: start at constraints.py.
The core compiles it again and follows it token by token: start at state.py.
Work that may be slow runs in processes of its own, for both: start at sandbox.py.
"""
