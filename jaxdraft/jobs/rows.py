"""Packed rows as a Grain data set, for a training loop of the user's own."""

import grain
import numpy as np

from jaxdraft.config.train import RowsSettings
from jaxdraft.data.packing import pack, seeded, shuffle_rows
from jaxdraft.data.rows import RowReader
from jaxdraft.data.skips import Skips
from jaxdraft.data.sources import open_features
from jaxdraft.data.timetable import cut_for_rows, usable_samples


def rows(settings: RowsSettings) -> grain.MapDataset:
    skips, length = Skips(settings.max_bad_share), settings.total_seq_len
    features = open_features(settings.data_path, settings.target_layer_ids, skips)
    pieces = cut_for_rows(features.index, usable_samples(features.index), settings, 0)
    random = seeded(settings.seed)
    plan = shuffle_rows(pack(pieces, np.arange(len(pieces)), length, settings.batch_size, random), 1, random)
    reader = RowReader(features, plan, np.iinfo(np.int32).max, skips)  # No target limits the token ids here.
    return grain.MapDataset.range(len(plan)).map(lambda number: reader.read(number, length)._asdict())
