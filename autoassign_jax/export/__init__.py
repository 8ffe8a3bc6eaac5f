"""A trained detector for use elsewhere: as StableHLO, as ONNX, or in mmdetection."""
