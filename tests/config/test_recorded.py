import shutil

from jaxdraft.config.parse import with_recorded
from tests.support.paths import DATA


def test_a_run_keeps_the_bundled_settings_that_it_began_with_unless_a_flag_is_given(tmp_path):
    run = shutil.copytree(DATA / "formats" / "run-2-muon", tmp_path / "run")
    bundled = {"lr": 1.0, "epochs": 9, "draft_vocab_size": 99, "total_seq_len": 7, "log_freq": 5}
    found = with_recorded(bundled, {"save_path": run, "total_seq_len": 8}, bundled=True)
    assert [found[name] for name in bundled] == [0.05, None, 16, 8, 5]
    assert with_recorded(bundled, {"save_path": run}, bundled=False)["lr"] == 1
