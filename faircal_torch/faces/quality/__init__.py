"""Image quality: measuring it from pixels, and degraded copies of crops for calibration."""
