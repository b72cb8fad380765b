import errno

import pytest

from jaxdraft import files


def test_a_failed_write_names_the_file_and_keeps_its_old_content(tmp_path):
    path = tmp_path / "notes.txt"
    files.write_text(path, "old")
    with pytest.raises(OSError, match=r"No space left.*notes\.txt"), files.atomic(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
