"""From a plain checkpoint and calibration tokens to a quantized folder, in steps that survive an interruption."""
