"""The work of `simulate`, `bench` and `plan`: from options as they were typed, to runs."""
