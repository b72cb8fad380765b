from dataclasses import asdict, replace

import pytest

from jaxdraft.config.parse import FIXED_SETTINGS
from jaxdraft.config.training import TrainSettings
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from jaxdraft.pipeline.folders import check_fixed_settings
from jaxdraft.runs.folder import RUN
from jaxdraft.train.spec import specify_run
from tests.support import parity


@pytest.mark.parametrize("family", ["eagle3", "dflash", "dspark"])
def test_every_family_can_go_on_with_the_settings_that_it_began_with(tmp_path, family):
    target = read_target_config(str(parity.TARGET))
    settings = TrainSettings(target=target.name, data_path=["d"], save_path=tmp_path, speculator_type=family)
    plan = specify_run(settings, target)
    fixed = {name: plan.settings.plain()[name] for name in FIXED_SETTINGS}
    RUN.write(tmp_path, {"family": family, "drafter": asdict(plan.config), "settings": fixed})
    check_fixed_settings(settings, tmp_path)
    with pytest.raises(UserError, match=r"settings: --seed was 42, and is now 1\."):
        check_fixed_settings(replace(settings, seed=1), tmp_path)
