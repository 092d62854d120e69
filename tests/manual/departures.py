"""Every way in which the tests depart from the manual as it is printed.

Besides these, a server gets a free port on loopback, and `batchwell run` gets `--private` if no
worker has its model. A plain `batchwell up` runs once, and the pages that print it share it. A test
fails for an entry that no block uses.
"""

# What a block says, and what is run in its place. {name} is an attribute of the Reader.
STAND_INS = {
    "localhost:8000": "{gateway}",
    "--port 8000": "",
    "postgresql://host/db": "{database.url}",
    "/var/lib/batchwell": "store",
    "/srv/": "{folder}/",
    "/home/ada/.local/share": "{folder}/data",
    "redis-shop-5c1e07aa": "redis-...",
    "gpu0@host": "gpu0@...",
    "id=7c1e...": "id=...",
    "make demo": "make -C {root} --old-file=setup demo BIN={bin} DEMO={folder}",
    # A tiny model with random weights, for one of 1.6 GB.
    "facebook/bart-large-mnli": "./tiny-nli",
    # The shared service has these models loaded already, and the default model on gpu0 alone.
    'queue="gpu1"': 'queue="gpu0"',
    "--model openai/whisper-tiny": "--model whisper",
    'client = batchwell.local("sentence-transformers/all-MiniLM-L6-v2")': (
        "client = batchwell.Client()"
    ),
    "triage.parquet --model HuggingFaceTB/SmolLM2-135M-Instruct": "triage.parquet --model llm",
    'batchwell.local("HuggingFaceTB/SmolLM2-135M-Instruct")': "batchwell.Client()",
    "schema=Triage)": 'schema=Triage, model="llm")',
    "sample.csv --model HuggingFaceTB/SmolLM2-135M-Instruct": "sample.csv --model llm",
    "teams.csv --model HuggingFaceTB/SmolLM2-135M-Instruct": "teams.csv --model llm",
    # The same work, but less of it.
    "--rate 50": "--rate 50 --duration 1",
    "--count 8": "--count 1",
}

# A pattern for what is not run, and why. `unrun` still checks its flags, paths and names.
NOT_RUN = {
    r"^make test": "It runs these tests.",
    r"pip install": "It would change the environment, or fill a new one.",
    r"python -m benchmarks": "It takes minutes and idle cores, or a GPU.",
    r"^batchwell tune": "It takes ten minutes. test_capacity.py runs it with short trials.",
    r"^(docker|kubectl|sbatch) ": "CI has no container engine and no cluster.",
    r"^scripts/pack-bundle|^build/bundle/run": "It downloads wheels for another host, with a GPU.",
    r"^ValueError: 2 rows, first on row 7": "test_status_page.py reads it in a browser.",
    r"^caller ──>": "It is a diagram.",
}
