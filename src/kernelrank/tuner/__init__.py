"""`kernelrank.autotune`: an autotuner that learns across problems."""
