"""One module for each group of routes. Those that run the model go through `server.flow`."""
