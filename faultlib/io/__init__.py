"""Reading files and directories of recordings.

One file, in the order of `read.FileReader`:

- `text`, `lvm`, `variables`, `tdms`, `uff` or `audio` decodes it to a `content.FileContent`:
  columns and entries, with all that the format declares.
- `planning` applies the keywords in `options`, and fills in a `plan.Plan`.
- `columns` assigns a role to each other column, by its name (`names`) and its values (`shapes`).
- `timing` determines the sample rate and the gaps, and `speed` the shaft speed. Both look up
  entries with `metadata`.

A directory:

- `table` reads a CSV file or a workbook, and `manifest` parses its rows. `manifest_writer` and
  `manifest_rows` write rows.
- `scan` lists the files, and `directory` joins them with the manifests and loads them.

`dates` parses the dates and running hours in metadata, file names and manifests.
"""
