"""Linear algebra with derivatives. Nothing here knows about Gaussian processes."""
