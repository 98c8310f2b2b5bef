"""The page, with no HTTP. It draws run files, whether they are live, simulated or saved.

`page` joins `scripts/`, `styles/` and `vendor/` into one document, and `report` gives it runs.
`what_if` runs the simulator for its sliders, which start from `presets`.
To read the scripts, start at `main.js`, and then `timeline.js`.
"""
