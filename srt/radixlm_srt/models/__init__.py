"""The models. A family names its blocks in a spec, and the decoder builds them from weights.

`read`, `families` and `specs` load no torch, so that the frontend can refuse a model early.
"""
