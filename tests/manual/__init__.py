"""Follows each page of the manual from top to bottom, in an empty folder, as a reader would.

| A fenced block | What is done with it |
|---|---|
| Whose first line is `# NAME.ext` | It is saved under that name |
| `console` | Each `$ ` line runs and must exit with 0. It must print the lines under it |
| `python` | It runs in the page's one interpreter. `print(x)  # 5` must print 5 |
| `toml`, `json`, `sql` | It is loaded as settings, parsed, or run in the page's database |
| Other `text`, or none | It is a sample: the page must have printed it, but for its numbers |
| Any other | The test fails |

In what a page shows, `...` stands for any text. So a new block or page is covered as it is written.
If it needs input files or a model, or you would check what it wrote, see `scenes`. If it cannot run
as it is printed, see `departures`.
"""
