from hypothesis import given
from hypothesis import strategies as st

from jaxdraft import files
from jaxdraft.storage.layouts import in_natural_order


@given(st.lists(st.text("019a_/.", max_size=8).map("dump_1".__add__), max_size=12))
def test_many_names_sort_as_each_does_alone(names):
    assert in_natural_order(names) == sorted(names, key=files.natural_order)
