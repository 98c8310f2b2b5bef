"""HTTP in front of an engine.

`process` owns the socket and the signals, and `app` the routes. A route goes through `flow`, which
reads the body, has a protocol translate it, hands it to the engine (`relay`) and sends what comes
back. `http/` has what stands between the socket and a route, and `monitoring/` the routes that only
show how the server is doing.
"""
