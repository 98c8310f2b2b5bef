"""The routes that show how the server is doing: its health, metrics, history and page."""
