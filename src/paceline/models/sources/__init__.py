"""Where a model comes from: a folder, or the hub. And how one model is told from another."""
