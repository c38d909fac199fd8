"""The torch formulas of calibrator files of formats 1 and 2. No new fit uses them."""
