from jaxdraft.train.loader import open_rows as rows
from jaxdraft.train.trainer import train

__all__ = ["rows", "train"]
