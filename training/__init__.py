"""Fit, evaluate and promote rankers."""

import os

# LightGBM's threads spin while they wait, and on a busy machine that takes the core from the thread that they
# are waiting for. libgomp reads this once, when it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
