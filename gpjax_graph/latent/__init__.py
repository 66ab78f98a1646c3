"""Latent Gaussian fields, one file per structure. ``base`` has the contract."""
