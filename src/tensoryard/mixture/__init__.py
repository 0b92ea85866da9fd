"""Weighted mixtures of tables, whose weights and sources may change when a job resumes."""

from tensoryard.mixture._mixture import Mixture, mix
