import json
import random

import numpy as np
import pytest

from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from tests.support.heads import TARGET, YARN, head, random_weights, read_files, write_files

HEAD = head(rope=YARN, windows=(8,))


def export(folder, format="hf"):
    export_drafter(HEAD, random_weights(HEAD), TARGET, folder, format)
    return load_drafter(folder)


def edit(folder, change):
    (folder / "config.json").write_text(json.dumps(change(read_files(folder)[0])))


@pytest.mark.parametrize("format", ["hf", "speculators"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_flipped_bit_gives_the_same_drafter_or_names_its_file(tmp_path, capsys, format, name):
    wanted, whole, draw = export(tmp_path, format), (tmp_path / name).read_bytes(), random.Random(0)
    header = len(whole) if name == "config.json" else 8 + int.from_bytes(whole[:8], "little")
    # The lowest bit of a digit gives another number, which is the damage that is hardest to see.
    digits = [8 * place for place in range(header) if whole[place : place + 1].isdigit()]
    refused = 0
    for bit in [
        b for bits in (digits, range(8 * header), range(8 * len(whole))) for b in draw.sample(bits, 30)
    ]:
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / name).write_bytes(damaged)
        capsys.readouterr()
        try:
            np.testing.assert_equal(load_drafter(tmp_path), wanted)
        except UserError as error:
            assert name in f"{error} {capsys.readouterr().err}"
            refused += 1
    assert refused > 30


def test_exporting_again_mends_damaged_weights(tmp_path):
    wanted, path = export(tmp_path), tmp_path / "model.safetensors"
    for damaged in (path.read_bytes()[:-1] + b"\xaa", b"\xff" + path.read_bytes()[1:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"model\.safetensors"):
            load_drafter(tmp_path)
        np.testing.assert_equal(export(tmp_path), wanted)


def test_an_edit_of_the_config_may_change_the_drafter_only_on_purpose(tmp_path, capsys):
    export(tmp_path)
    edit(tmp_path, lambda config: config | {"max_position_embeddings": 99})
    assert load_drafter(tmp_path)[0] == HEAD and "is not the one that was exported" in capsys.readouterr().err
    edit(tmp_path, lambda config: config | {"sliding_window": 9})
    with pytest.raises(UserError, match=r"windows was \(8,\), and is now \(9,\).*remove the key"):
        load_drafter(tmp_path)
    edit(tmp_path, lambda config: {key: value for key, value in config.items() if key != "jaxdraft"})
    assert load_drafter(tmp_path, TARGET.name)[0].windows == (9,)


def test_weights_without_a_checksum_load(tmp_path, capsys):
    wanted = export(tmp_path)
    np.testing.assert_equal(load_drafter(write_files(tmp_path, *read_files(tmp_path))), wanted)
    assert not capsys.readouterr().err
