"""Several engines behind one URL, on Ray Serve.

A request passes through these modules in turn:

- `front` takes it, and reads its `routing_key`.
- `relay` hands it to Ray, and carries the reply back.
- `router` is asked by Ray where it goes, and asks the `policy`.
- `replica` runs the ordinary server's routes on it.

`launch` starts all this for `radixlm serve`, and `app` for a Serve config file. `routing_key` and
`policy` run without Ray.
"""
