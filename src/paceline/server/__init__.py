"""HTTP in front of an engine.

`process` owns the socket and the signals, and `app` the routes. A route reads a body (`body`), has
a protocol translate it, hands it to the engine (`relay`) and sends what comes back (`responses`).
Before it stand `connection`, `request_log` and `access`, and `failures` shapes its errors.
"""
