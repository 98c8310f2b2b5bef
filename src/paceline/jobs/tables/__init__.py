"""Jobs whose output is made from their results: `paceline decide` and `paceline batch --prompt`.

A `Table` is read, a `Job` makes a request of each row, and `forms` writes rows and answers again.
"""
