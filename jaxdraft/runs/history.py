from jaxdraft.runs.checkpoint import checkpoints_of, find_checkpoint, read_trained, repair_manifest

__all__ = ["checkpoints_of", "find_checkpoint", "read_trained", "repair_manifest"]
