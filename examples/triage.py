"""Asks a language model about each ticket of a CSV file, and adds its answers as typed columns."""

import sys

from batchwell import Client

PROMPT = """Subject: {subject}
{body}

Which team should take this ticket: billing, cards or other? Is it urgent? Answer in JSON."""
SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": ["billing", "cards", "other"]}, "urgent": {"type": "boolean"}},
    "required": ["team", "urgent"],
    "additionalProperties": False,
}

with Client() as client:
    input, output = sys.argv[1:]
    report = client.run(input, output, "llm", prompt=PROMPT, schema=SCHEMA)
    tokens = report.prompt_tokens + report.completion_tokens
    print(f"Sorted {report.done:,} tickets with {tokens:,} tokens, and {report.failed:,} failed.")
