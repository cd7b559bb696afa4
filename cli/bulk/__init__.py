"""`batchline run`: a file of rows in, a file of results out.

Start at `_carry_out` in `command.py`. An `Origin` finds the input, and a `Source` reads it as
records. `RowWindow` sends them as rows through a `Sender`, and writes the results in order to a
journal, from which a stopped run resumes. `RunOutput.finish` makes the journal the output.

Shared
    rows           the types that pass between the stages, and the run's errors
    patience       retries calls to a bucket during an outage
    report         the progress bar and messages
Reading
    origins        finds the input: on disk, in a bucket or on the web
    sources        chooses the reader; itself reads plain lines, and folders of files
    decoding       a text file's encoding and lines; `compression` for gzip
    tables         CSV and TSV; `splitting` for cells, `first_release` to resume runs of 0.1.0
    sheets         .xlsx, which `sheet_export` parses in a child process
    headers        finds the header of a table or a sheet; `table_layout` reads the rows below it,
                   and `totals` warns of a row of totals
    json_rows      JSON Lines and JSON arrays
    arrays         .npy and .npz
    parquet_input  Parquet, with `parquet_limits` and `arrow_values`
Making a row's inputs
    columns        which columns feed which inputs
    values         cells to arrays; `numbers` for decimal marks and thousands separators
Sending
    runner         keeps a bounded window of requests under way
    sender         gets one request answered, with retries and a throttle
    watch          stops the run if the model changes, or if it or Redis is gone too long
Writing
    resume         whether to start, resume or refuse an output
    destinations   the output's files, on disk or in a bucket
    formats        chooses the writer
    text_output    JSON Lines and CSV, which are their own journals
    spool          the journal from which `npz_output` and `parquet_output` (with `arrow_columns`)
                   build their files at the end
    kept           the input's columns that `--keep` copies to the output
"""
