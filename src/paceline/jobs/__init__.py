"""Files of requests, run so that a crash loses no finished row and repeats none.

A `Source` reads rows, `answers` turns rows into results, and a `ResultFile` keeps them; `runner`
joins the three. `paceline batch`, `paceline decide` and the server's `batches` all go that way.
"""
