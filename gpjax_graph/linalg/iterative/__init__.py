"""Solves, traces and variances from sparse products alone."""
