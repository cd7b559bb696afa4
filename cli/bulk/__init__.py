"""`batchline run`: a file of rows in, a file of results out."""
