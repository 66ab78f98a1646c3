"""Bases turn a filter into matrix entries: K[x, y] = Σₖ cₖ Bₖ[x, y]."""
