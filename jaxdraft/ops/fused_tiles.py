from jaxdraft.ops.fused import Tile, Tiles

__all__ = ["Tile", "Tiles"]
