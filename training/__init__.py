"""Fit, evaluate and promote rankers."""

import os

# LightGBM's threads spin while they wait. On a machine that has other work, that made a fit several times
# slower than one thread. libgomp reads this once, when it loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
