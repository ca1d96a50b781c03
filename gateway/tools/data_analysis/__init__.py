"""`data_analysis`: reads a table as people save it, then profiles or queries it with DuckDB.

`tool` runs in the gateway, and starts `worker` as a process for each call. There `sources` reads the file, as
`records` or as a `grid` in which `layout` finds the table. `columns` gives each column a type with `numbers` and
`dates`, and `answers` makes the result. `charts` draws it, and `exports` saves it. A large table is `kept` for
the next call.

What a file may hold, and how it is read:

- Commas, semicolons, tabs or bars; `sep=;`; a BOM; CRLF: found from the file. The argument `delimiter` overrules.
- Text that is neither UTF-8 nor UTF-16 with a BOM: an error. The argument `encoding` overrules.
- A title above the header, a row of units, a repeated header, footnotes: left out, with a note. The argument
  `header_row` overrules, with 0 for no header.
- Two header rows, where the first names groups: joined, as `2024 Q1`. The argument `header_row` overrules.
- A last row called Total that is the sum of the others: left out, with a note. Other such rows are kept, with a note.
- A row with too few cells: ends in NULLs, with a note.
- A row with too many cells, or an unclosed quote: an error that names the row.
- `1,234.5`, `1.234,5`, `1 234,5`, `(12)`, `$12`, `12 kg`, `12%`: numbers, with a note for a unit. `12%` is 0.12, as in
  a workbook. The argument `decimal` overrules.
- `$ -`, as the accounting format writes zero: 0.
- `612 345 678` in every row: text in a column that is named as a phone number. Otherwise numbers, with a note.
- `1.234` or `1,234`, where no other number shows the decimal mark: in a comma-separated file the point is decimal, and
  so is that of `1.234` without semicolons. Otherwise an error. The argument `decimal` overrules.
- `01234`, `+4915112345678`, more than 18 digits: text, as typed.
- `2024-01-05`, `17/02/2024`, `2/17/24`, `5 Jan 2024`, `2024年1月5日`, with or without a time: dates. Times with a zone
  become UTC. The argument `date_order` overrules.
- `01/02/2024`, where no other date shows the order: an error. `01.02.2024` is read day first, with a note. The argument
  `date_order` overrules, as `DMY`, `MDY` or `YMD`.
- `20240105` or `45296`, in a column that is named as a date: the first is a date. The second stays a number, with a
  note on how to convert it.
- `n/a`, `NULL`, `-` or `#DIV/0!` among numbers or dates: NULL, with a note.
- One cell that does not fit its column: the column stays text, and a note names the cell.
- Several sheets: the first visible one that holds a table, with a note. The argument `sheet` overrules.
- JSON: an array of records, an object that holds one, or an object of columns. The argument `sheet` names the key.

A workbook gives its stored values, without their formats: 1234 shown as `01234` is 1234, and a formula that was never
calculated is NULL or 0, with a note. Month names must be English. A CSV file or sheet may have 2,000 columns, and
500,000 characters in a row.
"""

from gateway.tools.data_analysis.settings import DataAnalysisSettings
from gateway.tools.data_analysis.tool import DataAnalysis

__all__ = ["DataAnalysis", "DataAnalysisSettings"]
