"""An evaluation in words, tables and charts."""
