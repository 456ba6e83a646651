import numpy as np
import pyarrow as pa
import pytest

from privrec.datasets.arrow_arrays import as_text, from_numpy, from_texts, to_numpy


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint32", "float64"])
def test_numbers_convert_as_arrow_would(kind):
    values = np.arange(20, dtype=kind)[::2]
    column = from_numpy(values)
    assert column.equals(pa.array(values))
    with_null = pa.array([1, None], column.type)
    for each in column[3:7], column[:0], pa.chunked_array([column[5:], column[:0], with_null]):
        np.testing.assert_array_equal(to_numpy(each), each.to_numpy(), strict=True)


def test_texts_convert_as_arrow_would():
    for texts in [], [""], ["a", "", "né", "日本"]:
        assert from_texts(texts).equals(pa.array(texts, pa.string()))
    assert from_texts(["\ud800"]).to_pylist() == ["\\ud800"]
    assert as_text(pa.array([7, None])).to_pylist() == ["7", ""]
