"""The sparse engine: order a pattern, lay out its fronts, then factorise values."""
