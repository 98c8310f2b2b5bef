"""What stands between the socket and a route: connections, access, bodies, errors and logs."""
