import errno

import pytest

from jaxdraft import files
from jaxdraft.errors import UserError


def test_a_failed_write_names_the_file_and_keeps_its_old_content(tmp_path):
    path = tmp_path / "notes.txt"
    files.write_text(path, "old")
    with pytest.raises(OSError, match=r"No space left.*notes\.txt"), files.atomic(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_manifest_with_any_bit_flipped_is_read_rightly_or_named(tmp_path):
    format, fields = files.Format("store", 2), {"boundaries": [2, 4], "complete": True}
    format.write(tmp_path, fields)
    path = tmp_path / files.MANIFEST
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            assert format.read(tmp_path) == {"kind": "store", "version": 2} | fields
        except UserError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_every_version_from_2_on_needs_its_checksum(tmp_path, version):
    files.write_json(tmp_path / files.MANIFEST, {"kind": "store", "version": version})
    with pytest.raises(UserError, match="has changed since it was written"):
        files.Format("store", 4).read(tmp_path)


def test_a_lock_removes_only_the_empty_folders_that_it_made(tmp_path):
    with files.locked(tmp_path / "a" / "b"), files.locked(tmp_path / "c"), files.locked(tmp_path):
        (tmp_path / "c" / "kept").touch()
        with pytest.raises(UserError, match="Another jaxdraft"), files.locked(tmp_path / "a" / "b"):
            pass
        assert (tmp_path / "a" / "b").is_dir()
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    with pytest.raises(UserError, match="is a file"), files.locked(tmp_path / "c" / "kept"):
        pass
