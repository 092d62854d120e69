"""--update with --split and --pool."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from harness import new_site


def document(*ferries):
    """Each paragraph is one passage."""
    return "\n\n".join(f"the ferry {n} leaves at dawn , and nobody came ." for n in ferries)


OLD = [document(1, 2, 3), "", document(4, 5), document(6)]
NEW = [document(4, 5), document(1, 7, 3), "", document(8, 7), document(4, 5)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(folder := tmp_path_factory.mktemp("passages")) as site:
        tiny.save(folder / "model", "bert")
        model = '[models.it]\nkind = "embed"\nsource = "./model"\nprecision = "fp32"'
        site.configure(model)
        site.worker()
        yield site


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize(("pool", "rows", "reused"), [(None, 10, 7), ("mean", 5, 2)])
def test_an_edit_costs_only_its_passages_or_its_document(
    cluster, tmp_path, is_folder, pool, rows, reused
):
    def run(texts, name, **options):
        input = tmp_path / ("docs" if is_folder else "in.parquet")
        if is_folder:
            input.mkdir(exist_ok=True)
            for at, text in enumerate(texts):
                (input / f"{at}.txt").write_text(text)
        else:
            pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), input)
        report = cluster.client.run(input, tmp_path / name, "it", split=18, pool=pool, **options)
        return report, pq.read_table(tmp_path / name)

    run(OLD, "out.parquet")
    _, fresh = run(NEW, "fresh.parquet")
    for expected in (reused, rows - 1):
        report, table = run(NEW, "out.parquet", update=True, window=3)
        assert (report.done, report.reused, report.empty) == (rows, expected, 1)
        assert table.schema == fresh.schema
        assert table.drop_columns("output") == fresh.drop_columns("output")
        assert table["output"].is_null() == fresh["output"].is_null()
        found, right = (each["output"].drop_null().to_pylist() for each in (table, fresh))
        np.testing.assert_allclose(found, right, atol=1e-5)
