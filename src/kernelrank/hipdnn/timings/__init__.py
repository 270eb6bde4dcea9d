"""Timings that hipdnn_bench and uhd_gen recorded."""
