import pytest

from jaxdraft.cli.main import parse_command


@pytest.mark.parametrize("storage", ["bfloat16", "float32", "int8", "int4"])
def test_the_type_of_the_store_does_not_change_what_plan_computes_in(storage):
    flags = ["--target", "any", "--hidden-states-dtype", storage]
    _, planned = parse_command(["plan", *flags])
    _, run = parse_command(["run", *flags, "--data-path", "any", "--save-path", "any"])
    _, plain = parse_command(["plan", "--target", "any"])
    assert planned.hidden_states_dtype == storage and planned.dtype == run.dtype == plain.dtype
