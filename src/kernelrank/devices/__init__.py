"""HIP, CUDA and the CPU behind one interface."""
